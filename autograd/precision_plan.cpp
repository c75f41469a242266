#include "autograd/precision_plan.h"

#include <fnmatch.h>

#include <algorithm>

#include "autograd/pass.h"
#include "autograd/tape.h"
#include "core/check.h"
#include "core/text.h"
#include "kernels/gemm.h"

namespace mantissa {
namespace {

Recipe uniform(const QuantSpec& format) { return Recipe::of({format}, {format}, {format}); }

// Empty unless the weight is a linear layer's.
std::string layer_name(const Parameter& weight) {
  return weight.coverage() == Parameter::Coverage::recipe ? weight.name().substr(0, weight.name().rfind('.'))
                                                          : "";
}

bool names_layer(const std::string& pattern, const Parameter& weight) {
  const std::string layer = layer_name(weight);
  return !layer.empty() && fnmatch(pattern.c_str(), layer.c_str(), 0) == 0;
}

void require_match(const std::string& pattern, const std::vector<Parameter*>& parameters) {
  std::string layers;
  for (const Parameter* parameter : parameters) {
    if (names_layer(pattern, *parameter)) return;
    if (!layer_name(*parameter).empty() && layers.size() < 60)
      layers.append(" ").append(layer_name(*parameter));
  }
  fail("--exclude '{}' matches no linear layer; the first ones are{}", pattern, layers);
}

std::string in_words(const OperandSpec& operand) {
  return describe(operand.format) + (operand.rounding == Rounding::stochastic ? ", stochastic" : "");
}

}  // namespace

PrecisionPlan::PrecisionPlan(Precision precision, const std::vector<Parameter*>& parameters, Device device)
    : precision_(std::move(precision)), device_(device) {
  require(is_floating(precision_.compute), "the compute dtype {} is not floating-point", precision_.compute);
  require(!precision_.fallback.element.packed(), "the fallback format needs 16 bits or more");
  for (const std::string& pattern : precision_.exclude) require_match(pattern, parameters);
  std::vector<ScaleTable::Entry> delayed;
  for (Parameter* weight : parameters) {
    if (weight->shape().rank() != 2) continue;
    const bool covered = weight->coverage() == Parameter::Coverage::recipe &&
                         std::ranges::none_of(precision_.exclude, [&](const auto& pattern) {
                           return names_layer(pattern, *weight);
                         });
    covered_layers_ += covered ? 1 : 0;
    layers_[weight] =
        std::make_shared<LayerPlan>(*weight, covered ? precision_.recipe : uniform(precision_.fallback),
                                    precision_.compute, &scales_, delayed);
  }
  scales_ = ScaleTable(delayed, device);
}

const PrecisionPlan* PrecisionPlan::in_force() {
  const PrecisionPlan* plan = current_pass().plan;
  return plan != nullptr && plan->precision_.compute == autocast_dtype() ? plan : nullptr;
}

std::shared_ptr<LayerPlan> PrecisionPlan::layer_for(Parameter& weight) {
  if (const PrecisionPlan* plan = in_force(); plan != nullptr && plan->layers_.contains(&weight)) {
    return plan->layers_.at(&weight);
  }
  std::vector<ScaleTable::Entry> no_delayed_scales;
  return std::make_shared<LayerPlan>(weight, uniform(fallback_format()), autocast_dtype(), nullptr,
                                     no_delayed_scales);
}

QuantSpec PrecisionPlan::fallback_format() {
  const PrecisionPlan* plan = in_force();
  return plan != nullptr ? plan->precision_.fallback : QuantSpec{.element = element_of(autocast_dtype())};
}

void PrecisionPlan::forget_weights() {
  for (const auto& [weight, layer] : layers_) layer->forget_weights();
}

std::optional<kernels::Reading> PrecisionPlan::reading_by_slices(const Parameter& weight) const {
  return layers_.contains(&weight) ? layers_.at(&weight)->reading_by_slices() : std::nullopt;
}

std::vector<std::string> PrecisionPlan::describe() const {
  const auto line = [&](std::string_view name, const GemmSpec& gemm) {
    const std::string operands = gemm.left == gemm.right
                                     ? in_words(gemm.left)
                                     : fmt::format("[{}] by [{}]", in_words(gemm.left), in_words(gemm.right));
    return fmt::format("{}: {}; {}", name, operands,
                       kernels::gemm_path(gemm.left.format, gemm.right.format, device_));
  };
  const Recipe& recipe = precision_.recipe;
  const Recipe fallback = uniform(precision_.fallback);
  if (recipe == fallback || covered_layers_ == 0) return {line("every GEMM", fallback.forward)};
  return {line("forward, " + counted(covered_layers_, "layer"), recipe.forward),
          line("input gradient", recipe.input_gradient), line("weight gradient", recipe.weight_gradient),
          line("other GEMMs", fallback.forward)};
}

}  // namespace mantissa
