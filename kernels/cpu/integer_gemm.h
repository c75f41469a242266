#pragma once

// The GEMM for small block-scaled elements, such as MXFP4, MXFP6's E2M3 and NVFP4. Each element is a whole
// number of its format's finest steps, so VNNI's byte products sum a block exactly, four times as many to an
// instruction as in FP32. Each block's sum is then scaled and added in FP32, as a tensor core does it.

#include "kernels/cpu/gemm_tiling.h"
#include "kernels/gemm.h"

namespace mantissa::cpu {

// Whether the processor has AVX-512 with VNNI and VBMI.
bool has_byte_products();

// Whether both formats have such elements, in blocks of one length along their rows.
bool multiply_as_integers(const QuantSpec& a, const QuantSpec& b);

// `finish` receives each tile, its sums and their row stride. The sums do not yet include the tensor scales
// or the bias.
void integer_multiply(const QuantizedTensor& a, const QuantizedTensor& b, const kernels::GemmOptions& options,
                      FunctionRef<void(const Tile&, const float*, int64_t)> finish);

}  // namespace mantissa::cpu
