#include "autograd/var.h"

#include "autograd/node.h"
#include "kernels/backend.h"
#include "kernels/elementwise.h"

namespace mantissa {

Var Var::leaf(Tensor value) { return GradientSlot::attach(std::move(value)); }

Tensor Var::gradient() const {
  require(needs_gradient(), "a constant has no gradient; make it with Var::leaf");
  if (slot_->parameter != nullptr) return slot_->parameter->gradient();
  return slot_->gradient.defined() ? slot_->gradient : Tensor::zeros(shape(), dtype(), value_.device());
}

Var GradientSlot::attach(Tensor value, Parameter* parameter) {
  kernels::require_floating("gradient", value);
  Var var(std::move(value));
  var.slot_ = std::make_shared<GradientSlot>(GradientSlot{var.shape(), var.dtype(), parameter});
  return var;
}

void GradientSlot::add(Tensor contribution) {
  if (parameter != nullptr) {
    const Tensor total = parameter->gradient();
    kernels::binary(kernels::Binary::add, total, contribution, total);
  } else if (!gradient.defined()) {
    gradient =
        contribution.dtype() == dtype ? std::move(contribution) : kernels::converted(contribution, dtype);
  } else {
    Tensor total = gradient.unshared() ? gradient : kernels::empty_like(gradient);
    kernels::binary(kernels::Binary::add, gradient, contribution, total);
    gradient = std::move(total);
  }
}

SavedInput::SavedInput(const Var& var)
    : shape(var.shape()),
      dtype(var.dtype()),
      needs_gradient(var.needs_gradient()),
      parameter_(needs_gradient ? GradientSlot::of(var)->parameter : nullptr),
      value_(parameter_ != nullptr ? Tensor() : var.value()) {}

}  // namespace mantissa
