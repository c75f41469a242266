#pragma once

#include "core/quantized_tensor.h"

namespace mantissa::cuda {

// Each packed element times its block scale, and times the tensor scale unless that is left to a GEMM.
void decode_packed(const QuantizedTensor& matrix, bool with_tensor_scale, const Tensor& out);

// The GEMM of one row by the transpose of a packed matrix, which is decoded in registers only. `x` is FP32.
void multiply_row(const Tensor& x, const QuantizedTensor& matrix, const Tensor& bias, const Tensor& out);

}  // namespace mantissa::cuda
