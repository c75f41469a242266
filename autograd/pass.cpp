#include "autograd/pass.h"

#include <utility>
#include "autograd/node.h"
#include "core/check.h"
#include "kernels/reduce.h"

namespace mantissa {

Noise Pass::noise_for(const Shape& shape, std::string_view name) const {
  Noise draws = noise(name);
  draws.first = first_sample * (shape.elements() / samples);
  return draws;
}

void Pass::inspect(const Tensor& tensor, std::string_view relation, const Op& op) const {
  if (first_non_finite != nullptr && first_non_finite->empty() && !all_finite(tensor)) {
    *first_non_finite = fmt::format("{} {}", relation, op.describe());
  }
}

Pass& current_pass() {
  thread_local Pass pass;
  return pass;
}

PassScope::PassScope(const Pass& pass) : outer_(std::exchange(current_pass(), pass)) {}
PassScope::~PassScope() { current_pass() = std::move(outer_); }

bool all_finite(const Tensor& tensor) {
  return !is_floating(tensor.dtype()) || is_finite(kernels::amax(tensor).item());
}

}  // namespace mantissa
