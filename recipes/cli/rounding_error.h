#pragma once

#include "core/quantized_tensor.h"

namespace mantissa::cli {

// What rounding did to a tensor. Inputs that were not finite are only counted.
struct RoundingError {
  int64_t elements = 0;
  int64_t non_finite = 0;
  int64_t underflowed = 0;  // not zero before, and zero after
  int64_t clipped = 0;      // beyond the range that their scale gives
  double signal = 0;        // sums of squares
  double noise = 0;

  double sqnr_db() const;
  double share(int64_t count) const {
    return elements == 0 ? 0 : static_cast<double>(count) / static_cast<double>(elements);
  }
};

// `original` and `decoded` are FP32.
RoundingError measure_rounding(const Tensor& original, const QuantizedTensor& rounded, const Tensor& decoded);

}  // namespace mantissa::cli
