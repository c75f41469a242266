#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace mantissa {

// Lowers ASCII letters and leaves every other byte alone.
std::string lower_case(std::string_view text);

// Replaces each `from`, which must not be empty.
std::string replaced(std::string_view text, std::string_view from, std::string_view to);

// Drops the byte order mark with which Windows starts UTF-8.
std::string_view without_bom(std::string_view text);

// Parses a decimal int64_t, uint64_t or double. An error message says that `what` takes such a number.
template <class Number>
Number parse_number(std::string_view what, std::string_view text);

// Lays out rows of cells, with the first column aligned left and the others aligned right.
using Table = std::vector<std::vector<std::string>>;
std::string aligned(const Table& rows);

// Formats a size, such as "512 B", "3.4 MiB" or "1.2 TiB".
std::string describe_bytes(double bytes);

// Groups the digits in thousands: "834,304".
std::string with_commas(long long number);

// Formats a count with its noun in the singular or plural: "1 rank", "2,000 steps".
std::string counted(long long count, std::string_view noun);

}  // namespace mantissa
