#pragma once

#include "kernels/gemm.h"

namespace mantissa::cpu {

// Multiplies INT8 inputs by the transpose of INT4 or INT8 weights. Each 32 products are summed exactly in
// integers, and those sums are scaled and added in order, so a row's result does not depend on the other
// rows. Returns false, having done nothing, for other formats or if the processor lacks the instructions.
bool multiply_bytes(const QuantizedTensor& a, const QuantizedTensor& b, const Tensor& out,
                    const Tensor& bias);

}  // namespace mantissa::cpu
