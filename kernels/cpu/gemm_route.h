#pragma once

#include <optional>

#include "core/dtype.h"
#include "core/quant_spec.h"

namespace mantissa::cpu {

enum class GemmRoute : uint8_t { own_fp32, own_bf16, onednn_fp32, onednn_bf16 };

// In which a route multiplies.
constexpr DType dtype_of(GemmRoute route) {
  return route == GemmRoute::own_bf16 || route == GemmRoute::onednn_bf16 ? DType::bf16 : DType::fp32;
}

// BF16 instructions where the processor has them and they are exact for both formats, and otherwise FP32. Our
// own kernel decodes for free, so oneDNN has only AMX, and vectors of fewer `lanes` than AVX2's eight floats.
GemmRoute choose_gemm_route(const QuantSpec& a, const QuantSpec& b, int64_t lanes = 16);

// For tests and benchmarks: takes `route` wherever it is exact for the formats, or chooses freely again.
void force_gemm_route(std::optional<GemmRoute> route);

}  // namespace mantissa::cpu
