#include "recipes/cli/rounding_error.h"

#include <cmath>

#include "core/scale_rules.h"

namespace mantissa::cli {

double RoundingError::sqnr_db() const { return noise == 0 ? INFINITY : 10 * std::log10(signal / noise); }

RoundingError measure_rounding(const Tensor& original, const QuantizedTensor& rounded,
                               const Tensor& decoded) {
  const QuantSpec& spec = rounded.spec;
  const BlockShape block = rounded.block();
  // A scale that is no power of two is itself rounded, and may leave the largest value just outside.
  const bool exact_scales = spec.block_scale != BlockScale::fp32 && spec.tensor_scale == TensorScale::none;
  const double reach = double{full_scale(spec.element)} *
                       (rounded.tensor_scale.defined() ? rounded.tensor_scale.item() : 1) *
                       (exact_scales ? 1 : 1 + 1e-6);
  const std::span<const float> before = original.floats();
  const std::span<const float> after = decoded.floats();
  RoundingError error{.elements = original.elements()};
  for (int64_t i = 0; i < error.elements; ++i) {
    if (!std::isfinite(before[i])) {
      ++error.non_finite;
      continue;
    }
    const int64_t scale_index = i / rounded.columns / block.rows * ceil_div(rounded.columns, block.columns) +
                                i % rounded.columns / block.columns;
    const double scale = rounded.block_scales.defined()
                             ? read_block_scale(spec.block_scale, rounded.block_scales.data(), scale_index)
                             : 1;
    const double difference = double{after[i]} - before[i];
    error.signal += double{before[i]} * before[i];
    error.noise += difference * difference;
    error.underflowed += before[i] != 0 && after[i] == 0 ? 1 : 0;
    error.clipped += scale > 0 && std::abs(before[i]) > reach * scale ? 1 : 0;
  }
  return error;
}

}  // namespace mantissa::cli
