#include "nn/module.h"

namespace mantissa {

int64_t Module::parameter_count() const {
  int64_t count = 0;
  for (const Parameter* parameter : parameters()) count += parameter->shape().elements();
  return count;
}

void Module::initialize(uint64_t seed) {
  for (Parameter* parameter : parameters()) {
    if (!parameter->has_value()) parameter->move_to(Tensor::empty(parameter->shape()), {}, seed);
  }
}

}  // namespace mantissa
