#include "kernels/cpu/gemm_route.h"

#include "kernels/cpu/onednn_gemm.h"

namespace mantissa::cpu {
namespace {

std::optional<GemmRoute> forced_route;

bool exact_in_bf16(const QuantSpec& spec) {
  constexpr int kSignificantBits = 8;
  const ElementFormat& element = spec.element;
  if (element.kind == ElementFormat::Kind::codebook || spec.block_scale == BlockScale::fp32) return false;
  const int bits =
      element.kind == ElementFormat::Kind::integer ? element.bits - 1 : element.mantissa_bits + 1;
  return bits + (spec.block_scale == BlockScale::e4m3 ? 4 : 0) <= kSignificantBits;
}

}  // namespace

GemmRoute choose_gemm_route(const QuantSpec& a, const QuantSpec& b, bool tuned) {
  static const bool kNativeBf16 = bf16_instructions().has_value();
  const bool exact = exact_in_bf16(a) && exact_in_bf16(b);
  if (forced_route && (exact || forced_route != GemmRoute::onednn_bf16)) return *forced_route;
  if (exact && kNativeBf16) return GemmRoute::onednn_bf16;
  return tuned ? GemmRoute::own_fp32 : GemmRoute::onednn_fp32;
}

void force_gemm_route(std::optional<GemmRoute> route) { forced_route = route; }

}  // namespace mantissa::cpu
