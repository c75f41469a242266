// The kernels of ours that stand around a cuBLASLt call.
#pragma once

#include "kernels/gemm.h"

namespace mantissa::cuda {

// A matrix's block scales in the tiles of 128 × 4 that tensor cores read, padded with zeros.
Tensor tile_block_scales(const QuantizedTensor& matrix);

// The product of those tensor scales that are defined, and beta, for `LtProduct::factors`.
Tensor alpha_and_beta(const Tensor& left_scale, const Tensor& right_scale, bool accumulate);

// Takes `out` from the top left of the FP32 `sums`, with the options' bias and accumulation.
void finish_product(const Tensor& sums, const Tensor& out, const kernels::GemmOptions& options);

// The reference: FP32 matrices, a thread for each result.
Tensor plain_product(const Tensor& a, const Tensor& b, const kernels::GemmOptions& options);

}  // namespace mantissa::cuda
