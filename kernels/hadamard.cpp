#include "kernels/hadamard.h"

#include <bit>
#include <cmath>

#include "kernels/backend.h"

namespace mantissa::kernels {

Tensor hadamard(const Tensor& x, int axis, const Hadamard& matrix) {
  require_floating("hadamard", x);
  require(axis == 0 || axis == 1, "hadamard: a matrix has no axis {}", axis);
  require(std::has_single_bit(static_cast<unsigned>(matrix.size)) && matrix.size > 0 &&
              matrix.size <= Hadamard::kMaxSize,
          "hadamard: the size must be a power of two up to {}, not {}", Hadamard::kMaxSize, matrix.size);
  Tensor out = empty_like(x, DType::fp32);
  const auto norm = static_cast<float>(1 / std::sqrt(matrix.size));
  const auto kernels = launch<HadamardKernels>("hadamard", x, out);
  axis == 0 ? kernels->down_columns(x, matrix, norm, out) : kernels->along_rows(x, matrix, norm, out);
  return out;
}

}  // namespace mantissa::kernels
