#pragma once

#include <cmath>
#include <optional>
#include <span>

namespace mantissa::analysis {

struct Interval {
  double low, high;
};

struct Estimate {
  double mean = NAN;
  std::optional<Interval> interval{};  // empty with fewer than two values
};

// Returns the mean and its confidence interval by Student's t, assuming independent, normal values.
Estimate estimate_mean(std::span<const double> values, double confidence = 0.95);

// Adding values until the interval is narrow enough tends to stop on a lucky sample. With at least this many
// values, and intervals of this confidence, the last interval still holds the true mean 95 times in 100.
constexpr size_t kLeastValuesToStop = 8;
constexpr double kConfidenceWhenStopping = 0.97;

}  // namespace mantissa::analysis
