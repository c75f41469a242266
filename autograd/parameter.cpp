#include "autograd/parameter.h"

#include <utility>
#include "autograd/node.h"
#include "kernels/backend.h"
#include "kernels/elementwise.h"
#include "kernels/random.h"

namespace mantissa {

Initializer normal(float deviation) {
  return
      [deviation](const Tensor& part, const Noise& noise) { kernels::fill_normal(part, deviation, noise); };
}

Initializer constant(float value) {
  return [value](const Tensor& part, const Noise& /*noise*/) { kernels::fill(part, value); };
}

Initializer copy_of(Tensor values) {
  return [values = std::move(values)](const Tensor& part, const Noise& noise) {
    kernels::convert(values.flat().slice(noise.first, part.elements()).to(Device::cpu), part);
  };
}

ParameterOwner::ParameterOwner(ParameterOwner* parent, std::string_view name)
    : parent_(parent), name_(parent == nullptr ? std::string(name) : parent->claim_name(name)) {}

std::string ParameterOwner::claim_name(std::string_view child) {
  std::string full = name_.empty() ? std::string(child) : fmt::format("{}.{}", name_, child);
  require(!child.empty() && children_.emplace(child).second,
          "the name '{}' is empty or taken; each part of a module needs its own, which also seeds its values",
          full);
  return full;
}

Parameter::Parameter(ParameterOwner* owner, std::string_view name, const Shape& shape,
                     Initializer initializer, Coverage coverage)
    : shape_(shape), initializer_(std::move(initializer)), coverage_(coverage) {
  require(owner != nullptr && initializer_, "the parameter {} needs a module and an initializer", name);
  name_ = owner->claim_name(name);
  require(shape.elements() > 0, "the parameter {} has the empty shape {}", name_, shape);
  for (; owner != nullptr; owner = owner->parent_) owner->parameters_.push_back(this);
}

const Tensor& Parameter::value() const {
  require(has_value(), "{} has no values yet; give its module to an Engine, or call initialize() on it",
          name_);
  return master_;
}

Tensor Parameter::value_as(DType dtype) const {
  return rounded_.defined() && rounded_.dtype() == dtype ? rounded_ : kernels::converted(value(), dtype);
}

void Parameter::assign(const Initializer& values, uint64_t seed) {
  require(values != nullptr, "{}: there are no values to assign", name_);
  if (!has_value()) {
    initializer_ = values;
    return;
  }
  fill_from(values, seed);
  if (rounded_.defined()) kernels::convert(master_, rounded_);
}

const Tensor& Parameter::gradient() {
  require(!gradient_in_flight_,
          "the gradient of {} is already being summed over the ranks; an op must take a parameter as one of "
          "its inputs",
          name_);
  if (!gradient_.defined()) gradient_ = Tensor::zeros(shape_, DType::fp32, value().device());
  return gradient_;
}

Parameter::operator Var() { return is_recording() ? GradientSlot::attach(value(), this) : Var(value()); }

void Parameter::move_to(const Tensor& master, const Tensor& rounded, uint64_t seed) {
  if (has_value()) master.copy_from(master_);
  master_ = master;
  rounded_ = rounded;
  gradient_ = {};
  gradient_in_flight_ = false;
  padded_ = {};
  // The initializer is dropped once used, since it may hold a file open or a copy of the weights.
  if (initializer_) fill_from(std::exchange(initializer_, nullptr), seed);
  if (rounded_.defined()) kernels::convert(master_, rounded_);
}

void Parameter::fill_from(const Initializer& values, uint64_t seed) const {
  // Always on the CPU, so that every device starts from the same bits.
  const Tensor filled = master_.device() == Device::cpu ? master_ : Tensor::empty(shape_);
  values(filled.flat(), {RandomStream::named(seed, name_)});
  if (filled.device() != master_.device()) master_.copy_from(filled);
}

}  // namespace mantissa
