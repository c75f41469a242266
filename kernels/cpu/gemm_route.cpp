#include "kernels/cpu/gemm_route.h"

#include "kernels/cpu/onednn_gemm.h"
#include "kernels/gemm.h"

namespace mantissa::cpu {
namespace {

std::optional<GemmRoute> forced_route;

}  // namespace

GemmRoute choose_gemm_route(const QuantSpec& a, const QuantSpec& b, int64_t lanes) {
  static const std::optional<std::string_view> kBf16 = bf16_instructions();
  const bool exact = kernels::exact_in_bf16(a) && kernels::exact_in_bf16(b);
  if (forced_route && (exact || dtype_of(*forced_route) == DType::fp32)) return *forced_route;
  if (exact && kBf16) return kBf16 == "AMX" || lanes < 16 ? GemmRoute::onednn_bf16 : GemmRoute::own_bf16;
  return lanes >= 8 ? GemmRoute::own_fp32 : GemmRoute::onednn_fp32;
}

void force_gemm_route(std::optional<GemmRoute> route) { forced_route = route; }

}  // namespace mantissa::cpu
