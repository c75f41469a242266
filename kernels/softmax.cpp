#include "kernels/softmax.h"

#include "kernels/backend.h"

namespace mantissa::kernels {
namespace {

void check_loss(const CrossEntropyArguments& arguments, int64_t results_per_row) {
  const Tensor& logits = arguments.logits;
  require_floating("cross-entropy", logits);
  require_tensor("cross-entropy's targets", arguments.targets, DType::int32, logits.rows());
  require_tensor("cross-entropy", arguments.losses, DType::fp32, results_per_row * logits.rows());
  if (arguments.gradient.defined()) require_floating("cross-entropy", arguments.gradient, logits.shape());
  if (arguments.gradient.defined() || arguments.cast.defined())
    require_tensor("cross-entropy", arguments.upstream, DType::fp32, 1);
  require(arguments.padding >= 0 && arguments.padding < logits.columns(),
          "cross-entropy: there are no classes");
}

}  // namespace

Tensor softmax(const Tensor& x) {
  require_floating("softmax", x);
  Tensor out = empty_like(x, DType::fp32);
  launch<SoftmaxKernels>("softmax", x, out)->forward(x, out);
  return out;
}

Tensor softmax_backward(const Tensor& probabilities, const Tensor& gradient) {
  require_floating("softmax", probabilities);
  require_floating("softmax", gradient, probabilities.shape());
  Tensor out = empty_like(gradient, DType::fp32);
  launch<SoftmaxKernels>("softmax backward", probabilities, gradient, out)
      ->backward(probabilities, gradient, out);
  return out;
}

void cross_entropy(const CrossEntropyArguments& arguments) {
  const Tensor& logits = arguments.logits;
  check_loss(arguments, 2);
  launch<SoftmaxKernels>("cross-entropy", logits, arguments.targets, arguments.losses, arguments.gradient,
                         arguments.cast.matrix.codes, arguments.upstream)
      ->cross_entropy(arguments);
}

Orientations cross_entropy(const CrossEntropyArguments& arguments, const OperandRequest& request) {
  require_floating("cross-entropy", arguments.gradient, arguments.logits.shape());
  CrossEntropyArguments fused = arguments;
  fused.gradient = {};
  if (!request.column_sums.defined())
    fused.cast = request.row_cast(arguments.logits, arguments.gradient.dtype());
  if (fused.cast.defined() && backend<SoftmaxKernels>(arguments.logits.device()).fuses(fused)) {
    cross_entropy(fused);
    return request.from_cast(fused.cast);
  }
  cross_entropy(arguments);
  return request.from({arguments.gradient});
}

void divergence(const CrossEntropyArguments& arguments, const Tensor& reference) {
  const Tensor& logits = arguments.logits;
  check_loss(arguments, kDivergenceColumns);
  require_tensor("the divergence's reference", reference, DType::fp32,
                 logits.rows() * (logits.columns() - arguments.padding));
  launch<SoftmaxKernels>("divergence", logits, reference, arguments.targets, arguments.losses,
                         arguments.gradient, arguments.upstream)
      ->divergence(arguments, reference);
}

}  // namespace mantissa::kernels
