#pragma once

// Softmax, cross-entropy and KL divergence along the last axis, in FP32.

#include "kernels/operands.h"

namespace mantissa::kernels {

Tensor softmax(const Tensor& x);
Tensor softmax_backward(const Tensor& probabilities, const Tensor& gradient);

struct CrossEntropyArguments {
  Tensor logits;
  Tensor targets;  // int32, one for each row
  int32_t ignored_target;
  Tensor losses;  // written, FP32 [rows, 2]: the loss and 1, or two zeros for an ignored target
  // Optional: receives the gradient of the logits times the FP32 scalar `upstream`. It may alias `logits`.
  Tensor gradient{};
  Tensor upstream{};
  // How many logits at the end of each row are padding. They are not classes, and get a gradient of zero.
  int64_t padding = 0;
  RowCast cast{};  // written instead of a BF16 `gradient`; set it only if the backend `fuses` it
  // The gradient, but not the loss, includes this times the square of the logits' log-sum-exp.
  float z_loss = 0;
};

// The factor by which the z-loss multiplies a row's probabilities in the gradient.
MANTISSA_HOST_DEVICE float z_loss_gain(float z_loss, float log_sum_exp) {
  return 1 + 2 * z_loss * log_sum_exp;
}

// A target outside the logits is an error, which a GPU reports when the host next waits for it.
void cross_entropy(const CrossEntropyArguments& arguments);
// Like `cross_entropy` above, and returns the gradient quantised as requested by the linear layer that
// produced the logits. `arguments.gradient` must be allocated, but may stay unwritten.
Orientations cross_entropy(const CrossEntropyArguments& arguments, const OperandRequest& request);

// The columns of `losses` in `divergence`. A row whose target is ignored has zeros in all of them.
enum DivergenceColumn : uint8_t { kDivergence, kCounted, kTopsAgree, kCrossEntropy, kDivergenceColumns };

// Like `cross_entropy`, but the loss and its gradient are those of the KL divergence from the softmax of
// `reference`, which is FP32 and has no padding. `losses` is [rows, kDivergenceColumns], and there is no
// `cast`.
void divergence(const CrossEntropyArguments& arguments, const Tensor& reference);

class SoftmaxKernels {
 public:
  static const SoftmaxKernels& cpu();
  static const SoftmaxKernels& cuda();
  virtual ~SoftmaxKernels() = default;

  virtual void forward(const Tensor& x, const Tensor& out) const = 0;
  virtual void backward(const Tensor& probabilities, const Tensor& gradient, const Tensor& out) const = 0;
  virtual void cross_entropy(const CrossEntropyArguments& arguments) const = 0;
  virtual void divergence(const CrossEntropyArguments& arguments, const Tensor& reference) const = 0;
  virtual bool fuses(const CrossEntropyArguments& /*arguments*/) const { return false; }
};

}  // namespace mantissa::kernels
