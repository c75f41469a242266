#include "kernels/elementwise.h"

#include "kernels/backend.h"
#include "kernels/reduce.h"

namespace mantissa::kernels {
namespace {

Shape halved(const Tensor& gate_up) {
  require_floating("gated activation", gate_up);
  require(gate_up.columns() % 2 == 0, "gated activation: the last axis of {} does not halve",
          gate_up.shape());
  return gate_up.shape().with(-1, gate_up.columns() / 2);
}

const char* glu_name(Unary op, bool backward) {
  require(op == Unary::silu || op == Unary::gelu_tanh, "a gate takes SiLU or the tanh GELU");
  if (op == Unary::silu) return backward ? "swiglu backward" : "swiglu";
  return backward ? "geglu backward" : "geglu";
}

}  // namespace

void fill(const Tensor& out, float value) {
  require_floating("fill", out);
  launch<ElementwiseKernels>("fill", out)->fill(out, value);
}

void convert(const Tensor& x, const Tensor& out) {
  require_floating("convert", out);
  require_floating("convert", x, out.shape());
  launch<ElementwiseKernels>("convert", x, out)->convert(x, out);
}

Tensor converted(const Tensor& x, DType dtype) {
  if (x.dtype() == dtype) return x;
  Tensor out = empty_like(x, dtype);
  convert(x, out);
  return out;
}

Tensor unary(Unary op, const Tensor& x) {
  require_floating("element-wise op", x);
  Tensor out = empty_like(x);
  launch<ElementwiseKernels>("activation", x, out)->unary(op, x, out);
  return out;
}

Tensor unary_backward(Unary op, const Tensor& x, const Tensor& gradient) {
  require_floating("element-wise op", x);
  require_floating("element-wise op", gradient, x.shape());
  Tensor out = empty_like(x);
  launch<ElementwiseKernels>("activation backward", x, gradient, out)->unary_backward(op, x, gradient, out);
  return out;
}

void binary(Binary op, const Tensor& a, const Tensor& b, const Tensor& out) {
  for (const Tensor* tensor : {&a, &b, &out}) {
    require_floating("arithmetic", *tensor);
    require(tensor->elements() == out.elements() || tensor->elements() == 1,
            "arithmetic: {} does not match {}", tensor->shape(), out.shape());
  }
  launch<ElementwiseKernels>("arithmetic", out, a, b)->binary(op, a, b, out);
}

Tensor glu(Unary op, const Tensor& gate_up) {
  Tensor out = Tensor::empty(halved(gate_up), gate_up.dtype(), gate_up.device());
  launch<ElementwiseKernels>(glu_name(op, false), gate_up, out)->glu(op, gate_up, out);
  return out;
}

Tensor glu_backward(Unary op, const Tensor& gate_up, const Tensor& gradient) {
  require_floating("gated activation", gradient, halved(gate_up));
  Tensor out = empty_like(gate_up);
  launch<ElementwiseKernels>(glu_name(op, true), gate_up, gradient, out)
      ->glu_backward(op, gate_up, gradient, out);
  return out;
}

Shape Activated::shape() const { return activation.gated && !gradient.defined() ? halved(x) : x.shape(); }

Tensor Activated::value(const Tensor& column_sums) const {
  if (!column_sums.defined()) {
    if (activation.gated)
      return gradient.defined() ? glu_backward(activation.gate_op(), x, gradient)
                                : glu(activation.gate_op(), x);
    if (!activation.op) return x;
    return gradient.defined() ? unary_backward(*activation.op, x, gradient) : unary(*activation.op, x);
  }
  if (!gradient.defined() || !backend<ElementwiseKernels>(x.device()).sums_columns(*this)) {
    Tensor out = value();
    add_rows_to(out, column_sums);
    return out;
  }
  require_tensor("activation backward", column_sums, DType::fp32, x.columns());
  Tensor out = empty_like(x);
  launch<ElementwiseKernels>(activation.gated ? "swiglu backward" : "activation backward", x, gradient, out,
                             column_sums)
      ->activate_and_sum(*this, out, column_sums);
  return out;
}

Activated Activated::backward(const Tensor& at_result) const {
  require_floating("activation backward", at_result, shape());
  return activation.is_none() ? Activated{at_result} : Activated{x, activation, at_result};
}

}  // namespace mantissa::kernels
