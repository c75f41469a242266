#include "kernels/hadamard.h"

#include <bit>

#include "kernels/backend.h"

namespace mantissa::kernels {

void Hadamard::validate() const {
  require(size > 0 && size <= kMaxSize && std::has_single_bit(static_cast<unsigned>(size)),
          "a rotation's size is a power of two from 1 to {}, not {}", kMaxSize, size);
}

Tensor hadamard(const Tensor& x, int axis, const Hadamard& matrix) {
  require_floating("hadamard", x);
  require(axis == 0 || axis == 1, "hadamard: a matrix has no axis {}", axis);
  matrix.validate();
  Tensor out = empty_like(x, DType::fp32);
  launch<HadamardKernels>("hadamard", x, out)->rotate(x, axis, matrix, out);
  return out;
}

// The matrix without signs, H, is its own inverse. So the inverse of D·H is H·D, which is H·(D·H)·H.
Tensor inverse_hadamard(const Tensor& x, int axis, const Hadamard& matrix) {
  return hadamard(hadamard(hadamard(x, axis, {matrix.size}), axis, matrix), axis, {matrix.size});
}

}  // namespace mantissa::kernels
