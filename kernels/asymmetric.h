#pragma once

// The quantiser for integers with a zero point. `kernels::quantize` is its front end.

#include "core/quantized_tensor.h"

namespace mantissa::kernels {

class AsymmetricKernels {
 public:
  static const AsymmetricKernels& cpu();
  static const AsymmetricKernels& cuda();
  virtual ~AsymmetricKernels() = default;

  // Each code is x × (1 / scale) + zero point, rounded to nearest even and clamped.
  virtual void quantize(const Tensor& x, const Tensor& non_finite, const QuantizedTensor& out) const = 0;
};

}  // namespace mantissa::kernels
