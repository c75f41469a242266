#include "kernels/cpu/gemm_route.h"

#include "kernels/cpu/integer_gemm.h"
#include "kernels/cpu/onednn_gemm.h"
#include "kernels/gemm.h"

namespace mantissa::cpu {
namespace {

std::optional<GemmRoute> forced_route;

}  // namespace

GemmRoute choose_gemm_route(const QuantSpec& a, const QuantSpec& b, bool tuned) {
  static const bool kNativeBf16 = bf16_instructions().has_value();
  const bool exact = kernels::exact_in_bf16(a) && kernels::exact_in_bf16(b);
  const bool as_integers = has_byte_products() && multiply_as_integers(a, b);
  if (forced_route && (exact || forced_route != GemmRoute::onednn_bf16) &&
      (as_integers || forced_route != GemmRoute::own_integers))
    return *forced_route;
  if (exact && kNativeBf16) return GemmRoute::onednn_bf16;
  if (as_integers && tuned) return GemmRoute::own_integers;
  return tuned ? GemmRoute::own_fp32 : GemmRoute::onednn_fp32;
}

void force_gemm_route(std::optional<GemmRoute> route) { forced_route = route; }

}  // namespace mantissa::cpu
