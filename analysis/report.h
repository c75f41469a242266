#pragma once

#include "analysis/comparison.h"

namespace mantissa::analysis {

constexpr const char* kReportFile = "report.html";

// Returns a self-contained HTML page. To report a single run, pass a comparison with one contender.
std::string report_page(const Comparison& comparison, const Setup& setup);
// The same for runs of which only the losses are known.
std::string losses_page(const Comparison& comparison, const Setup& setup);

}  // namespace mantissa::analysis
