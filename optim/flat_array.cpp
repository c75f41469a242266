#include "optim/flat_array.h"

#include "core/check.h"
#include "kernels/elementwise.h"

namespace mantissa {

constexpr int64_t kGroup = kernels::LeanArray::kGroup;

Tensor flat_zeros(int64_t length, DType dtype, Device device) {
  Tensor buffer = Tensor::empty({length}, dtype, device);
  kernels::fill(buffer, 0);
  return buffer;
}

Tensor masked_like(const Tensor& masters, const Tensor& values) {
  return kernels::unary_backward(kernels::Unary::relu, kernels::unary(kernels::Unary::abs, masters), values);
}

FlatArray FlatArray::lean_weights(const Tensor& rounded) {
  FlatArray array;
  array.elements_ = rounded.elements();
  array.lean_ = {Form::weights, Tensor::zeros(rounded.shape(), DType::u8, rounded.device()), rounded};
  return array;
}

FlatArray FlatArray::lean_moments(Form form, int64_t elements, Device device) {
  FlatArray array;
  array.elements_ = elements;
  array.lean_ = {form, Tensor::zeros({elements}, DType::u8, device),
                 Tensor::zeros({elements / kGroup}, DType::fp32, device)};
  return array;
}

FlatArray FlatArray::slice(int64_t first, int64_t count) const {
  if (!is_lean()) return FlatArray(fp32_.slice(first, count));
  require(first % kGroup == 0, "lean state cannot be cut at {}, inside a group", first);
  const int64_t padded = round_up(count, kGroup), sharing = lean_.form == Form::weights ? 1 : kGroup;
  FlatArray part;
  part.elements_ = count;
  part.lean_ = {lean_.form, lean_.codes.slice(first, padded),
                lean_.coarse.slice(first / sharing, padded / sharing)};
  return part;
}

Tensor FlatArray::values() const {
  if (!is_lean()) return fp32_;
  const Tensor decoded = Tensor::empty(lean_.codes.shape(), DType::fp32, device());
  kernels::decode_lean(lean_, decoded);
  return decoded.slice(0, elements_);
}

void FlatArray::store(const Tensor& values) const {
  if (!is_lean()) {
    if (values.data() != fp32_.data()) fp32_.copy_from(values);
    return;
  }
  if (elements_ % kGroup == 0) return kernels::encode_lean(values, lean_);
  const Tensor padded = Tensor::zeros(lean_.codes.shape(), DType::fp32, device());
  padded.slice(0, elements_).copy_from(values);
  kernels::encode_lean(padded, lean_);
}

void FlatArray::change(FunctionRef<void(const Tensor&)> in_place) const {
  const Tensor all = values();
  in_place(all);
  store(all);
}

}  // namespace mantissa
