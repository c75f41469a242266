// The kernels of ours that stand around a cuBLASLt call.
#pragma once

#include "kernels/cuda/cublaslt.h"
#include "kernels/gemm.h"

namespace mantissa::cuda {

// A matrix's block scales as cuBLASLt reads them for `padded_rows` rows, with zeros in all padding.
Tensor arrange_scales(const QuantizedTensor& matrix, int64_t padded_rows, ScaleLayout layout);

// The product of those tensor scales that are defined, and beta, for `LtProduct::factors`.
Tensor alpha_and_beta(const Tensor& left_scale, const Tensor& right_scale, bool accumulate);

// Takes `out` from the top left of the FP32 `sums`, with the options' bias and accumulation.
void finish_product(const Tensor& sums, const Tensor& out, const kernels::GemmOptions& options);

// The reference: FP32 matrices, a thread for each result.
Tensor plain_product(const Tensor& a, const Tensor& b, const kernels::GemmOptions& options);

}  // namespace mantissa::cuda
