#include "autograd/forward_context.h"

#include <utility>
#include "autograd/node.h"
#include "autograd/quantized_linear.h"
#include "core/check.h"
#include "kernels/reduce.h"

namespace mantissa {

Noise RandomState::noise_for(const Shape& shape, std::string_view name) const {
  Noise draws = noise(name);
  draws.first = first_sample * (shape.elements() / samples) + (context_rank << 48);
  return draws;
}

void Hooks::inspect(const Tensor& tensor, std::string_view relation, const Op& op) const {
  if (first_non_finite != nullptr && first_non_finite->empty() && !all_finite(tensor)) {
    *first_non_finite = fmt::format("{} {}", relation, op.describe());
  }
}

void Hooks::show_activation(const Parameter& weight, const Tensor& values) const {
  if (observer != nullptr && values.elements() > 0) observer->activation(weight, values);
}

ForwardContext& current_context() {
  thread_local ForwardContext context;
  return context;
}

ContextScope::ContextScope(const ForwardContext& context)
    : outer_(std::exchange(current_context(), context)) {}
ContextScope::~ContextScope() { current_context() = outer_; }

bool all_finite(const Tensor& tensor) {
  return !is_floating(tensor.dtype()) || is_finite(kernels::amax(tensor).item());
}

}  // namespace mantissa
