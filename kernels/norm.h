#pragma once

// LayerNorm and RMSNorm along the last axis, with the residual addition that comes before them.

#include "core/tensor.h"

namespace mantissa::kernels {

struct NormWeights {
  Tensor gain;           // FP32
  Tensor bias{};         // FP32, optional
  bool centered = true;  // LayerNorm subtracts the mean, and RMSNorm does not
  float epsilon = 1e-5F;
};

struct NormOutputs {
  Tensor input;  // what was normalised: `x`, or the FP32 sum of `x` and the branch
  Tensor normed;
  Tensor statistics;  // FP32 [rows, 2]: the mean, and the reciprocal of the deviation
};

// Normalises x + branch; `branch` is optional.
NormOutputs norm(const Tensor& x, const Tensor& branch, const NormWeights& weights, DType dtype);

struct NormGradients {
  Tensor normed;    // given
  Tensor bypass{};  // given, optional: what reached the input by other ways
  Tensor input{};   // written, with the bypass added
  Tensor branch{};  // written, optional: the same again, in another dtype
  Tensor gain{};    // added to, optional
  Tensor bias{};    // added to, optional
};

void norm_backward(const Tensor& input, const Tensor& statistics, const NormWeights& weights,
                   const NormGradients& gradients);

class NormKernels {
 public:
  static const NormKernels& cpu();
  static const NormKernels& cuda();
  virtual ~NormKernels() = default;

  virtual void forward(const Tensor& x, const Tensor& branch, const NormWeights& weights,
                       const NormOutputs& out) const = 0;
  virtual void backward(const Tensor& input, const Tensor& statistics, const NormWeights& weights,
                        const NormGradients& gradients) const = 0;
};

}  // namespace mantissa::kernels
