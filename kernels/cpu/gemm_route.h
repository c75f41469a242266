#pragma once

#include <optional>

#include "core/quant_spec.h"

namespace mantissa::cpu {

enum class GemmRoute : uint8_t { own_fp32, onednn_fp32, onednn_bf16 };

// BF16 instructions where the processor has them and they are exact for both formats. Otherwise our own
// kernel if it is `tuned` for the instruction set, since it decodes for free; otherwise oneDNN's.
GemmRoute choose_gemm_route(const QuantSpec& a, const QuantSpec& b, bool tuned);

// For tests and benchmarks: takes `route` wherever it is exact for the formats, or chooses freely again.
void force_gemm_route(std::optional<GemmRoute> route);

}  // namespace mantissa::cpu
