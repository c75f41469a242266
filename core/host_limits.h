#pragma once

#include <optional>
#include <string_view>

namespace mantissa {

// Bytes that each of `processes` equal processes on this machine can still take.
double available_memory(int processes);

// Throws, before anything is allocated, unless `processes` processes can each take `bytes` more.
void require_memory(double bytes, int processes, std::string_view what, std::string_view remedy);

// The processors' worth of time that a container allows, if it sets a limit.
std::optional<double> processor_quota();

}  // namespace mantissa
