#pragma once

#include "core/quantized_tensor.h"

namespace mantissa::cuda {

// The FP32 amax of each of `out`'s blocks, of any shape. `out` is to hold `x`, or if `turned` its transpose.
Tensor block_maxima(const Tensor& x, const QuantizedTensor& out, bool turned);

}  // namespace mantissa::cuda
