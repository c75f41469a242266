#include "autograd/layer_plan.h"

#include "autograd/pass.h"
#include "core/check.h"
#include "kernels/gemm.h"

namespace mantissa {
namespace {

// For a GEMM that sums over the tensor's rows.
OperandSpec down_columns(const OperandSpec& operand) {
  return {operand.format.transposed(), operand.rounding};
}

}  // namespace

LayerPlan::LayerPlan(Parameter& weight, const Recipe& recipe, DType compute, const ScaleTable* table,
                     std::vector<ScaleTable::Entry>& delayed)
    : weight_(weight), compute_(compute), table_(table) {
  const auto bind = [&](std::string_view role, const OperandSpec& first, const OperandSpec& second) {
    Uses uses{{first, fmt::format("{}/{}/1", weight.name(), role)},
              {second, fmt::format("{}/{}/2", weight.name(), role)}};
    for (Operand* operand : {&uses.first, &uses.second}) {
      operand->spec.format.validate();
      if (operand->spec.format.tensor_scale == TensorScale::delayed) {
        operand->scale_entry = std::ssize(delayed);
        delayed.push_back({operand->spec.format, role == "gradient"});
      }
      if (uses.alike()) break;
    }
    return uses;
  };
  input_ = bind("input", recipe.forward.left, down_columns(recipe.weight_gradient.right));
  weights_ = bind("weight", recipe.forward.right, down_columns(recipe.input_gradient.right));
  gradient_ = bind("gradient", recipe.input_gradient.left, down_columns(recipe.weight_gradient.left));
}

QuantizedTensor LayerPlan::forward(const Tensor& x, const Tensor& bias, const Tensor& out, bool saves) {
  QuantizedTensor input = quantize(x, input_.first);
  kernels::gemm(input, forward_weight(), out, {.transpose_b = true, .bias = bias});
  if (!saves) return {};
  return input_.alike() ? input : quantize(x, input_.second);
}

void LayerPlan::backward(const Tensor& gradient, const QuantizedTensor& saved_input,
                         const Tensor& input_gradient) {
  QuantizedTensor rounded;
  if (input_gradient.defined() || gradient_.alike()) rounded = quantize(gradient, gradient_.first);
  if (input_gradient.defined()) kernels::gemm(rounded, backward_weight(), input_gradient);
  if (!gradient_.alike()) rounded = quantize(gradient, gradient_.second);
  kernels::gemm(rounded, saved_input, weight_.gradient(), {.transpose_a = true, .accumulate = true});
}

void LayerPlan::forget_weights() { forward_weight_ = backward_weight_ = {}; }

QuantizedTensor LayerPlan::quantize(const Tensor& x, const Operand& operand, bool batched) const {
  const Pass& pass = current_pass();
  kernels::QuantizeOptions options{.rounding = operand.spec.rounding};
  if (options.rounding == Rounding::stochastic) {
    options.noise = pass.noise_for(x, operand.name);
    if (!batched) options.noise.first = 0;
  }
  if (table_ != nullptr) options.non_finite = table_->non_finite();
  if (operand.scale_entry >= 0) {
    options.multiplier = table_->multiplier(operand.scale_entry);
    if (pass.keeps_maxima) options.observed_amax = table_->observed(operand.scale_entry);
  }
  return kernels::quantize(x, operand.spec.format, options);
}

const QuantizedTensor& LayerPlan::forward_weight() {
  if (!forward_weight_.defined())
    forward_weight_ = quantize(weight_.value_as(compute_), weights_.first, false);
  return forward_weight_;
}

const QuantizedTensor& LayerPlan::backward_weight() {
  if (weights_.alike()) return forward_weight();
  if (!backward_weight_.defined())
    backward_weight_ = quantize(weight_.value_as(compute_), weights_.second, false);
  return backward_weight_;
}

}  // namespace mantissa
