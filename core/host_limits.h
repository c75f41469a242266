#pragma once

#include <optional>
#include <string>

namespace mantissa {

std::string host_name();

// Bytes that each of `processes` equal processes on this machine can still take.
double available_memory(int processes);

// The processors' worth of time that a container allows, if it sets a limit.
std::optional<double> processor_quota();

}  // namespace mantissa
