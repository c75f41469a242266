#pragma once

#include "kernels/gemm.h"

namespace mantissa::cpu {

// The GEMM for a few rows of `a`, as in generation, which reads `b` once. It gives the bits of the tiled FP32
// GEMM with slabs of this depth. Returns false, having done nothing, if it has no kernel for `b`.
bool multiply_rows(const QuantizedTensor& a, const QuantizedTensor& b, const Tensor& out, const Tensor& bias,
                   int64_t slab);

}  // namespace mantissa::cpu
