#pragma once

#include "core/quantized_tensor.h"

namespace mantissa::cuda {

// Writes each packed element times its block scale. The tensor scale is optional, since a GEMM can apply it.
void decode_packed(const QuantizedTensor& matrix, bool with_tensor_scale, const Tensor& out);

// Multiplies up to `kFewRows` rows by the transpose of a packed matrix, which is decoded only in registers.
void multiply_rows(const Tensor& x, const QuantizedTensor& matrix, const Tensor& bias, const Tensor& out);

}  // namespace mantissa::cuda
