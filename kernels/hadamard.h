#pragma once

#include <cmath>

#include "core/philox.h"
#include "core/tensor.h"

namespace mantissa::kernels {

// The orthogonal matrix diag(signs) × H / √size, with Sylvester's Hadamard matrix H.
struct Hadamard {
  static constexpr int kMaxSize = 128;

  // The matrix whose signs are the first Philox block of `signs`.
  static Hadamard drawn(int size, const Noise& signs) { return {size, signs.stream.block(0), signs}; }

  MANTISSA_HOST_DEVICE bool is_negated(int index) const {
    const uint32_t low = (index & 32) == 0 ? negated.a : negated.b,
                   high = (index & 32) == 0 ? negated.c : negated.d;
    return size > 1 && (((index & 64) == 0 ? low : high) >> (index & 31) & 1) != 0;
  }
  float norm() const { return static_cast<float>(1 / std::sqrt(size)); }
  // Throws unless the size is allowed.
  void validate() const;

  int size = 1;           // a power of two
  PhiloxWords negated{};  // bit i is set where sign i is negative
  // If `negated` was drawn from this noise, and the noise's step is on the device, a GPU draws the
  // signs itself, so that each replay of a CUDA graph gets new ones.
  Noise drawn_from{};
};

// Multiplies each group of `size` values along an axis of `x` by the Hadamard matrix. A short last group is
// left unchanged. The result is FP32, and bit-identical on every backend.
Tensor hadamard(const Tensor& x, int axis, const Hadamard& matrix);
// Undoes `hadamard`, up to rounding.
Tensor inverse_hadamard(const Tensor& x, int axis, const Hadamard& matrix);

class HadamardKernels {
 public:
  static const HadamardKernels& cpu();
  static const HadamardKernels& cuda();
  virtual ~HadamardKernels() = default;

  // Each value is multiplied by its sign and by the norm, and then goes through butterflies of increasing
  // stride.
  virtual void rotate(const Tensor& x, int axis, const Hadamard& matrix, const Tensor& out) const = 0;
};

}  // namespace mantissa::kernels
