#include "kernels/quantize.h"

#include "kernels/backend.h"
#include "kernels/reduce.h"

namespace mantissa::kernels {

QuantizedTensor quantize(const Tensor& x, const QuantSpec& spec, const QuantizeOptions& options) {
  require_floating("quantize", x);
  if (spec.element == element_of(x.dtype())) return QuantizedTensor::plain(x);
  spec.validate();
  for (const Tensor* word : {&options.non_finite, &options.observed_amax}) {
    if (word->defined()) require_tensor("quantize", *word, DType::int32, 1);
  }
  if (options.multiplier.defined()) require_tensor("quantize", options.multiplier, DType::fp32, 1);
  const bool own_scale = spec.tensor_scale != TensorScale::none && !options.multiplier.defined();
  QuantizedTensor out = QuantizedTensor::empty(spec, x.rows(), x.columns(), x.device());
  backend<QuantizeKernels>(x.device()).quantize(x, own_scale ? amax(x) : Tensor(), options, out);
  return out;
}

Tensor dequantize(const QuantizedTensor& matrix, DType dtype) {
  require(matrix.defined() && is_floating(dtype), "dequantize: needs a matrix and a floating dtype");
  Tensor out = Tensor::empty({matrix.rows, matrix.columns}, dtype, matrix.codes.device());
  backend<QuantizeKernels>(out.device()).dequantize(matrix, out);
  return out;
}

void commit_scales(const DelayedScales& scales, int64_t position, const Tensor& loss_scales) {
  const int64_t tensors = scales.history.rows();
  require_tensor("commit scales", scales.history, DType::fp32, scales.history.elements());
  require_tensor("commit scales", scales.observed, DType::int32, tensors);
  require_tensor("commit scales", scales.targets, DType::fp32, tensors);
  require_tensor("commit scales", scales.is_gradient, DType::int32, tensors);
  require_tensor("commit scales", scales.multipliers, DType::fp32, tensors);
  require_tensor("commit scales", loss_scales, DType::fp32, 2);
  require(position >= 0 && position < scales.history.columns(), "commit scales: {} is outside the history",
          position);
  backend<QuantizeKernels>(loss_scales.device()).commit_scales(scales, position, loss_scales);
}

}  // namespace mantissa::kernels
