#pragma once

#include "analysis/probe.h"

namespace mantissa::cli {

std::string json_of(const std::vector<analysis::Probe>& probes);
void print(const std::vector<analysis::Probe>& probes);

}  // namespace mantissa::cli
