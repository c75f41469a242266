#pragma once

#include "core/philox.h"
#include "core/tensor.h"

namespace mantissa::kernels {

// The orthogonal matrix diag(signs) × H / √size, with Sylvester's Hadamard matrix H.
struct Hadamard {
  static constexpr int kMaxSize = 64;

  int size = 1;          // a power of two
  uint64_t negated = 0;  // bit i is set where sign i is negative
  // Where those bits are the first of a stream whose step is on the device, a GPU draws them itself.
  Noise drawn_from{};
};

// Multiplies each group of `size` values along an axis of the matrix `x`. A short last group stays as it is.
// The result is FP32, with the same bits on every backend.
Tensor hadamard(const Tensor& x, int axis, const Hadamard& matrix);

class HadamardKernels {
 public:
  static const HadamardKernels& cpu();
  static const HadamardKernels& cuda();
  virtual ~HadamardKernels() = default;

  // Values are multiplied by their sign and `norm`, and then go through butterflies of rising stride.
  virtual void along_rows(const Tensor& x, const Hadamard& matrix, float norm, const Tensor& out) const = 0;
  virtual void down_columns(const Tensor& x, const Hadamard& matrix, float norm, const Tensor& out) const = 0;
};

}  // namespace mantissa::kernels
