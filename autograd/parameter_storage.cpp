#include "autograd/parameter_storage.h"

#include <algorithm>
#include <utility>

#include "autograd/frozen_storage.h"
#include "core/check.h"
#include "kernels/quantize.h"

namespace mantissa {

ParameterStorage& ParameterStorage::of(const Parameter& parameter) {
  require(parameter.has_value(),
          "{} has no values yet; give its module to an Engine, or call initialize() on it", parameter.name());
  return *parameter.storage_;
}

void ParameterStorage::move_in(Parameter& parameter, std::shared_ptr<ParameterStorage> storage,
                               const Shape& local_shape, uint64_t seed) {
  storage->assign(parameter.has_value() ? copy_of(parameter.gathered()) : parameter.initializer_,
                  RandomStream::named(seed, parameter.name()));
  parameter.initializer_ = nullptr;  // the initializer may hold a file open, or a copy of the weights
  parameter.storage_ = std::move(storage);
  parameter.local_shape_ = local_shape;
}

Initializer ParameterStorage::take_values(Parameter& parameter) {
  Initializer values = parameter.has_value() ? copy_of(parameter.gathered().clone()) : parameter.initializer_;
  if (!parameter.packed_source_ && !(parameter.has_value() && parameter.packed_format_)) return values;
  if (!parameter.has_value()) {
    values = made_whole([source = parameter.packed_source_](const RandomStream& /*unused*/) {
      return kernels::dequantize(source().matrix());
    });
  }
  parameter.packed_source_ = nullptr;
  parameter.packed_format_ = {};
  parameter.storage_ = nullptr;
  return values;
}

void ParameterStorage::pass_on(Parameter& from, Parameter& to) {
  from.packed_source_ ? FrozenStorage::assign_packed(to, from.packed_source_) : to.assign(from.initializer_);
  to.grid_ = from.grid_;
}

GradientTarget ParameterStorage::gradient_for_product(const Shape& shape) {
  return {leading(gradient(), shape)};
}

bool any_is_spread(const std::vector<Parameter*>& parameters) {
  return std::ranges::any_of(parameters, [](const Parameter* parameter) {
    return parameter->has_value() && ParameterStorage::of(*parameter).is_spread();
  });
}

Initializer made_whole(std::function<Tensor(const RandomStream&)> make) {
  return
      [make = std::move(make), whole = std::make_shared<Tensor>()](const Tensor& part, const Noise& place) {
        if (!whole->defined()) *whole = make(place.stream).flat();
        part.copy_from(whole->slice(place.first, part.elements()));
        if (place.first + part.elements() == whole->elements()) *whole = {};
      };
}

void initialize(const Tensor& flat, const Initializer& values, const Noise& noise) {
  const Tensor filled = flat.device() == Device::cpu ? flat : Tensor::empty(flat.shape());
  values(filled, noise);
  if (filled.device() != flat.device()) flat.copy_from(filled);
}

}  // namespace mantissa
