#pragma once

#include "core/quantized_tensor.h"

namespace mantissa::cuda {

// Each packed element times its block scale, and times the tensor scale unless that is left to a GEMM.
void decode_packed(const QuantizedTensor& matrix, bool with_tensor_scale, const Tensor& out);

}  // namespace mantissa::cuda
