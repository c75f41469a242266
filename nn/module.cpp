#include "nn/module.h"

namespace mantissa {

int64_t Module::parameter_count() const {
  int64_t count = 0;
  for (const Parameter* parameter : parameters()) count += parameter->shape().elements();
  return count;
}

void Module::initialize(uint64_t seed, Device device) {
  for (Parameter* parameter : parameters()) {
    if (!parameter->has_value())
      parameter->move_to(Tensor::empty(parameter->shape(), DType::fp32, device), {}, seed);
  }
}

}  // namespace mantissa
