#pragma once

#include "analysis/comparison.h"
#include "workflows/comparison_folder.h"

namespace mantissa {

// All the runs that the settings allow for, each as `read` finds it in its folder.
analysis::Comparison comparison_of(
    const std::filesystem::path& folder, const ComparisonSettings& settings,
    const std::function<analysis::RunRecord(const std::filesystem::path&)>& read);

// Reads the comparison in `folder`, finished or not. `setup` receives the introduction of its report.
analysis::Comparison read_comparison(const std::filesystem::path& folder, analysis::Setup& setup);

// Writes report.html for the run or the comparison in `folder`, finished or not, and returns what it shows. A
// comparison also gets gaps.svg, results.csv and results.tex. `baseline` may name a precision to use in place
// of its first.
analysis::Comparison write_report(const std::filesystem::path& folder, const std::string& baseline = "");

}  // namespace mantissa
