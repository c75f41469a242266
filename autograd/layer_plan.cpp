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

kernels::SummedOverRows LayerPlan::forward(const kernels::Activated& x, const Tensor& bias, const Tensor& out,
                                           bool saves) {
  kernels::Orientations input = quantize(x, input_, {.first = true, .second = saves});
  kernels::gemm(input.over_columns, weights(out.columns(), saves).over_columns, out,
                {.transpose_b = true, .bias = bias});
  return std::move(input.over_rows);
}

void LayerPlan::backward(const Tensor& gradient, const kernels::SummedOverRows& saved_input,
                         const Tensor& input_gradient) {
  const auto [over_columns, over_rows] =
      quantize({gradient}, gradient_, {.first = input_gradient.defined(), .second = true});
  if (input_gradient.defined()) {
    const kernels::SummedOverRows& weight = weights(gradient.columns(), true).over_rows;
    kernels::gemm(over_columns, weight.matrix, input_gradient, {.transpose_b = weight.transposed});
  }
  const Tensor& total = weight_.gradient();
  kernels::gemm(
      over_rows.matrix, saved_input.matrix,
      gradient.columns() == total.rows() ? total : weight_.padded_.gradient,
      {.transpose_a = !over_rows.transposed, .transpose_b = saved_input.transposed, .accumulate = true});
}

int64_t LayerPlan::padded_outputs() const {
  const Tensor& padded = weight_.padded_.value;
  // A plan without a table belongs to no engine, and so its weight may have no padded gradient.
  return table_ != nullptr && padded.defined() ? padded.rows() : weight_.shape()[0];
}

void LayerPlan::forget_weights() { quantized_weights_ = {}; }

kernels::Reading LayerPlan::reading_of(const Operand& operand, const Shape& shape, bool batched) const {
  const Pass& pass = current_pass();
  kernels::QuantizeOptions options{.rounding = operand.spec.rounding};
  if (options.rounding == Rounding::stochastic) {
    options.noise = pass.noise_for(shape, operand.name);
    if (!batched) options.noise.first = 0;
  }
  if (table_ != nullptr) options.non_finite = table_->non_finite();
  if (operand.scale_entry >= 0) {
    options.multiplier = table_->multiplier(operand.scale_entry);
    if (pass.keeps_maxima) options.observed_amax = table_->observed(operand.scale_entry);
  }
  return {operand.spec.format, std::move(options)};
}

kernels::Orientations LayerPlan::quantize(const kernels::Activated& x, const Uses& uses,
                                          Wanted wanted) const {
  const kernels::Reading first = reading_of(uses.first, x.shape(), wanted.batched);
  const kernels::Reading own_second =
      uses.alike() ? kernels::Reading() : reading_of(uses.second, x.shape(), wanted.batched);
  const kernels::Reading* second = uses.alike() ? &first : &own_second;
  return kernels::quantize_both(x, wanted.first ? &first : nullptr, wanted.second ? second : nullptr);
}

const kernels::Orientations& LayerPlan::weights(int64_t outputs, bool for_backward) {
  if (quantized_weights_.over_columns.rows != outputs ||
      (for_backward && !quantized_weights_.over_rows.matrix.defined())) {
    const Tensor value = outputs == weight_.shape()[0] ? weight_.value_as(compute_) : weight_.padded_.value;
    quantized_weights_ =
        quantize({value}, weights_, {.first = true, .second = for_backward, .batched = false});
  }
  return quantized_weights_;
}

}  // namespace mantissa
