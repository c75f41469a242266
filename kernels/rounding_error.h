#pragma once

// Measurements on the host, for reports. They wait for a GPU.

#include "core/quantized_tensor.h"
#include "core/rounding_error.h"

namespace mantissa::kernels {

RoundingError measure_rounding(const Tensor& original, const QuantizedTensor& rounded);

// The same on evenly spaced bands of rows, if the matrix is large. A tensor that was in its format already
// shows no noise; if that is FP16, its zeros count as underflows, since most of them are.
RoundingError sample_rounding(const Tensor& original, const QuantizedTensor& rounded, bool transposed);

}  // namespace mantissa::kernels
