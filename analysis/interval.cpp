#include "analysis/interval.h"

#include <numbers>
#include <numeric>

namespace mantissa::analysis {
namespace {

// P(|T| < √freedom × tan(angle)) for Student's T. For integer degrees of freedom, this is a finite series.
double central_mass(double angle, size_t freedom) {
  const double cosine = std::cos(angle);
  const bool odd = freedom % 2 == 1;
  double series = 0;
  double term = odd ? cosine : 1;
  for (size_t power = freedom % 2; power < freedom; power += 2) {
    series += term;
    term *= cosine * cosine * static_cast<double>(power + 1) / static_cast<double>(power + 2);
  }
  return odd ? (angle + std::sin(angle) * series) * 2 / std::numbers::pi : std::sin(angle) * series;
}

double critical_t(size_t freedom, double confidence) {
  double low = 0;
  double high = std::numbers::pi / 2;
  for (int halving = 0; halving < 50; ++halving) {
    const double middle = (low + high) / 2;
    (central_mass(middle, freedom) < confidence ? low : high) = middle;
  }
  return std::sqrt(freedom) * std::tan(low);
}

}  // namespace

Estimate estimate_mean(std::span<const double> values, double confidence) {
  if (values.empty()) return {};
  const auto count = static_cast<double>(values.size());
  const double mean = std::accumulate(values.begin(), values.end(), 0.0) / count;
  if (values.size() == 1) return {mean};
  double squares = 0;
  for (const double value : values) squares += (value - mean) * (value - mean);
  const double margin = critical_t(values.size() - 1, confidence) * std::sqrt(squares / (count - 1) / count);
  return {mean, Interval{mean - margin, mean + margin}};
}

}  // namespace mantissa::analysis
