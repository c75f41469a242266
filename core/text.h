#pragma once

#include <string>
#include <string_view>

namespace mantissa {

// Lowers ASCII letters and leaves every other byte alone.
std::string lower_case(std::string_view text);

// "512 B", "3.4 MiB", "1.2 TiB".
std::string describe_bytes(double bytes);

// "834,304".
std::string with_commas(long long number);

// "1 rank", "2,000 steps".
std::string counted(long long count, std::string_view noun);

}  // namespace mantissa
