#pragma once

#include "kernels/gemm.h"

namespace mantissa::cpu {

// The GEMM for a row product. It reads `b` once, in the order of its memory, and packs nothing.
void multiply_row(const QuantizedTensor& a, const QuantizedTensor& b, const Tensor& out,
                  const kernels::GemmOptions& options);

}  // namespace mantissa::cpu
