#pragma once

#include <string_view>

#include "autograd/forward_context.h"
#include "kernels/hadamard.h"
#include "precision/precision.h"

namespace mantissa {

// The matrix of a recipe's rotation in this step. Both operands of a GEMM must pass the same `name`.
inline kernels::Hadamard matrix_of(const Rotation& rotation, const RandomState& random,
                                   std::string_view name) {
  // Transformer Engine's fixed signs, +++-+------+-+--, repeated. A set bit is a minus.
  constexpr uint32_t kSigns = 0xD7E8D7E8;
  return rotation.fresh_signs ? kernels::Hadamard::drawn(rotation.size, random.noise(name))
                              : kernels::Hadamard{rotation.size, {kSigns, kSigns, kSigns, kSigns}};
}

}  // namespace mantissa
