#pragma once

#include <optional>

#include "core/quant_spec.h"

namespace mantissa::cpu {

enum class GemmRoute : uint8_t { own_fp32, onednn_fp32, onednn_bf16, own_integers };

// Prefers BF16 instructions, if the processor has them and BF16 holds both formats exactly. Next come our own
// kernels, if they are `tuned` for the instruction set: that for integers where it applies, and then that in
// FP32, which decodes for free. Last is oneDNN in FP32. The formats' rows must run along the summed axis.
GemmRoute choose_gemm_route(const QuantSpec& a, const QuantSpec& b, bool tuned);

// For tests and benchmarks: forces `route` wherever it is exact for the formats. An empty `route` restores
// the automatic choice.
void force_gemm_route(std::optional<GemmRoute> route);

}  // namespace mantissa::cpu
