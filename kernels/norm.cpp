#include "kernels/norm.h"

#include "kernels/backend.h"

namespace mantissa::kernels {

NormOutputs norm(const Tensor& x, const Tensor& branch, const NormWeights& weights, DType dtype) {
  require_floating("norm", x);
  if (branch.defined()) require_floating("norm", branch, x.shape());
  require_tensor("norm's gain", weights.gain, DType::fp32, x.columns());
  if (weights.bias.defined()) require_tensor("norm's bias", weights.bias, DType::fp32, x.columns());
  NormOutputs out{branch.defined() ? empty_like(x, DType::fp32) : x, empty_like(x, dtype),
                  Tensor::empty({x.rows(), 2}, DType::fp32, x.device())};
  launch<NormKernels>("norm", x, branch, weights.gain, weights.bias, out.normed,
                      branch.defined() ? out.input : Tensor())
      ->forward(x, branch, weights, out);
  return out;
}

void norm_backward(const Tensor& input, const Tensor& statistics, const NormWeights& weights,
                   const NormGradients& gradients) {
  require_floating("norm", gradients.normed, input.shape());
  require_floating("norm", gradients.input, input.shape());
  require_tensor("norm", statistics, DType::fp32, 2 * input.rows());
  require_tensor("norm's gain", weights.gain, DType::fp32, input.columns());
  for (const Tensor* tensor : {&gradients.bypass, &gradients.branch}) {
    if (tensor->defined()) require_floating("norm", *tensor, input.shape());
  }
  for (const Tensor* tensor : {&gradients.gain, &gradients.bias}) {
    if (tensor->defined()) require_tensor("norm", *tensor, DType::fp32, input.columns());
  }
  launch<NormKernels>("norm backward", input, statistics, weights.gain, gradients.normed, gradients.bypass,
                      gradients.input, gradients.branch, gradients.gain, gradients.bias)
      ->backward(input, statistics, weights, gradients);
}

}  // namespace mantissa::kernels
