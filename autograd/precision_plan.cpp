#include "autograd/precision_plan.h"

#include <fnmatch.h>

#include <algorithm>
#include <cmath>

#include "autograd/forward_context.h"
#include "autograd/tape.h"
#include "core/check.h"
#include "core/text.h"
#include "kernels/gemm.h"

namespace mantissa {
namespace {

Recipe uniform(const QuantSpec& format) { return Recipe::of({format}, {format}, {format}); }

// The name by which layer patterns match the head, if the head takes the recipe.
constexpr const char* kHead = "head";

bool matches(const std::vector<std::string>& patterns, const std::string& layer) {
  return !layer.empty() && std::ranges::any_of(patterns, [&](const std::string& pattern) {
    return fnmatch(pattern.c_str(), layer.c_str(), 0) == 0;
  });
}

// A layer's name up to the end of its first part that is a number. Empty if it has none.
std::string block_of(const std::string& layer) {
  for (size_t first = 0, end = 0; first < layer.size(); first = end + 1) {
    end = std::min(layer.find('.', first), layer.size());
    if (layer.find_first_not_of("0123456789", first) >= end) return layer.substr(0, end);
  }
  return {};
}

// The same layer in the first expert, or else the layer itself. All experts' layers have the same depth.
std::string in_first_expert(const Parameter& weight) {
  std::string layer = layer_name(weight);
  if (layer.empty() || !weight.is_in_expert()) return layer;
  const size_t end = layer.rfind('.'), first = layer.rfind('.', end - 1) + 1;
  return fmt::format("{}0{}", layer.substr(0, first), layer.substr(end));
}

// How many of the last `layers` take the fallback.
int64_t tail_of(const std::vector<const Parameter*>& layers, const Precision& precision) {
  if (precision.fallback_blocks == 0)
    return std::llround(precision.fallback_tail * static_cast<double>(layers.size()));
  std::set<std::string> blocks;
  int64_t tail = 0;
  for (auto layer = layers.rbegin(); layer != layers.rend(); ++layer) {
    const std::string block = block_of(layer_name(**layer));
    if (block.empty()) continue;
    if (!blocks.contains(block) && std::ssize(blocks) == precision.fallback_blocks) break;
    blocks.insert(block);
    tail = layer - layers.rbegin() + 1;
  }
  require(std::ssize(blocks) == precision.fallback_blocks, "fallback_blocks is {}, but the model has {}",
          precision.fallback_blocks, counted(std::ssize(blocks), "block"));
  return tail;
}

std::string in_words(const OperandSpec& operand) {
  return (operand.quantizer ? operand.quantizer->name() + ", held in " : "") + describe(operand.format) +
         (operand.rounding == Rounding::stochastic ? ", stochastic" : "");
}

std::string in_words(std::string_view name, const GemmSpec& gemm, Device device) {
  const bool fast = gemm.fast_accumulation && kernels::accumulate_fast(gemm.left.format, gemm.right.format);
  return fmt::format(
      "{}: {}{}{}; {}", name,
      gemm.left == gemm.right ? in_words(gemm.left)
                              : fmt::format("[{}] by [{}]", in_words(gemm.left), in_words(gemm.right)),
      gemm.rotation.size > 1 ? fmt::format(", rotated by {}", gemm.rotation.size) : "",
      fast ? ", fast accumulation" : "", kernels::gemm_path(gemm.left.format, gemm.right.format, device));
}

}  // namespace

std::string layer_name(const Parameter& weight) {
  return weight.coverage() == Parameter::Coverage::recipe && weight.shape().rank() == 2
             ? weight.name().substr(0, weight.name().rfind('.'))
             : "";
}

bool names_layer(const std::vector<std::string>& patterns, const Parameter& weight) {
  return matches(patterns, layer_name(weight));
}

void require_matching_layers(std::string_view origin, const std::vector<std::string>& patterns,
                             const std::vector<Parameter*>& weights) {
  for (const std::string& pattern : patterns) {
    if (std::ranges::any_of(weights,
                            [&](const Parameter* weight) { return names_layer({pattern}, *weight); }))
      continue;
    std::string layers;
    for (const Parameter* weight : weights) {
      if (layers.size() < 60 && !layer_name(*weight).empty()) layers.append(" ").append(layer_name(*weight));
    }
    fail("{} '{}' matches no linear layer; the first ones are{}", with_settings(origin), pattern, layers);
  }
}

PrecisionPlan::PrecisionPlan(Precision precision, const std::vector<Parameter*>& parameters, Device device)
    : precision_(std::move(precision)), device_(device) {
  precision_.validate();
  std::ranges::copy_if(parameters, std::back_inserter(linear_weights_),
                       [](const Parameter* weight) { return !layer_name(*weight).empty(); });
  for (const Parameter* weight : parameters) {
    if (weight->is_head() && precision_.quantized_head && layer_name(*weight).empty()) head_ = weight;
  }
  const auto require_matches = [&](std::string_view origin, std::vector<std::string> patterns) {
    std::erase_if(patterns,
                  [&](const std::string& pattern) { return head_ != nullptr && matches({pattern}, kHead); });
    require_matching_layers(origin, patterns, parameters);
  };
  require_matches("`exclude`", precision_.exclude);
  for (const RecipeOverride& change : precision_.overrides) require_matches("the override of", change.layers);

  std::vector<const Parameter*> by_depth;
  std::ranges::copy_if(linear_weights_, std::back_inserter(by_depth), [](const Parameter* weight) {
    return in_first_expert(*weight) == layer_name(*weight);
  });
  std::set<std::string> tail;
  for (const Parameter* weight : std::span(by_depth).last(tail_of(by_depth, precision_)))
    tail.insert(layer_name(*weight));
  std::vector<ScaleTable::Entry> delayed;
  for (Parameter* weight : parameters) {
    if (weight->shape().rank() != 2) continue;
    for (Phase& phase : phases_[weight] = phases_of(*weight, tail.contains(in_first_expert(*weight)))) {
      changes_.insert(phase.from_step);
      const size_t earlier = delayed.size();
      phase.layer =
          std::make_shared<QuantizedLinear>(*weight, phase.recipe, precision_.compute, &scales_, &delayed);
      for (size_t entry = earlier; entry < delayed.size(); ++entry) {
        starts_of_delayed_scales_.insert(phase.from_step);
        if (phase.from_step > 1) delayed[entry].name += fmt::format("@{}", phase.from_step);
      }
    }
  }
  scales_ = ScaleTable(delayed, device, precision_.delayed_scaling);
}

std::vector<PrecisionPlan::Phase> PrecisionPlan::phases_of(const Parameter& weight, bool in_tail) const {
  const Recipe fallback = uniform(precision_.fallback);
  const std::string layer = &weight == head_ ? kHead : layer_name(weight);
  if (layer.empty() || matches(precision_.exclude, layer)) return {{1, fallback}};
  std::vector<Phase> phases{{1, in_tail ? fallback : precision_.recipe}};
  for (const RecipeOverride& change : precision_.overrides) {
    if (change.layers.empty() ? in_tail : !matches(change.layers, layer)) continue;
    std::erase_if(phases, [&](const Phase& phase) { return phase.from_step >= change.from_step; });
    if (phases.empty() || phases.back().recipe != change.recipe)
      phases.push_back({change.from_step, change.recipe});
  }
  for (auto phase = phases.begin(); phase != phases.end() && phase->from_step < precision_.qat_start;
       ++phase) {
    if (!phase->recipe.straight_through) continue;
    const Recipe later = std::exchange(phase->recipe, fallback);
    if (phase + 1 == phases.end() || (phase + 1)->from_step > precision_.qat_start)
      phase = phases.insert(phase + 1, {precision_.qat_start, later}) - 1;
  }
  return phases;
}

const PrecisionPlan::Phase* PrecisionPlan::phase_of(const Parameter& weight) const {
  const auto phases = phases_.find(&weight);
  if (phases == phases_.end()) return nullptr;
  return &*std::prev(std::ranges::upper_bound(phases->second, step_, {}, &Phase::from_step));
}

const PrecisionPlan* PrecisionPlan::in_force() {
  const PrecisionPlan* plan = current_context().precision.plan;
  return plan != nullptr && plan->precision_.compute == autocast_dtype() ? plan : nullptr;
}

std::shared_ptr<QuantizedLinear> PrecisionPlan::layer_for(Parameter& weight) {
  const PrecisionPlan* plan = in_force();
  if (const Phase* phase = plan != nullptr ? plan->phase_of(weight) : nullptr) return phase->layer;
  return std::make_shared<QuantizedLinear>(weight, uniform(fallback_format()), autocast_dtype());
}

QuantSpec PrecisionPlan::fallback_format() {
  const PrecisionPlan* plan = in_force();
  return plan != nullptr ? plan->precision_.fallback : QuantSpec{.element = element_of(autocast_dtype())};
}

const Precision* PrecisionPlan::precision_in_force() {
  const PrecisionPlan* plan = in_force();
  return plan != nullptr ? &plan->precision_ : nullptr;
}

DType PrecisionPlan::logits_dtype() {
  return in_force() != nullptr ? in_force()->precision_.logits : DType::fp32;
}

DType PrecisionPlan::residual_dtype() {
  return in_force() != nullptr ? in_force()->precision_.residual : DType::fp32;
}

bool PrecisionPlan::starts_delayed_scales() const {
  // If no scales were ever committed, as after resuming with another precision, any step that uses them
  // counts as their first.
  const auto& starts = starts_of_delayed_scales_;
  return starts.contains(step_) || (scales_.commits() == 0 && !starts.empty() && *starts.begin() <= step_);
}

void PrecisionPlan::forget_weights() {
  for (const auto& [weight, phases] : phases_) {
    for (const Phase& phase : phases) phase.layer->forget_weights();
  }
}

const Recipe* PrecisionPlan::recipe_of(const Parameter& weight) const {
  const Phase* phase = phase_of(weight);
  return phase != nullptr ? &phase->recipe : nullptr;
}

const QuantizedLinear& PrecisionPlan::layer_of(const Parameter& weight) const {
  return *phase_of(weight)->layer;
}

std::optional<kernels::QuantizeRequest> PrecisionPlan::request_for_slices(const Parameter& weight) const {
  const Phase* phase = phase_of(weight);
  return phase != nullptr ? phase->layer->request_for_slices() : std::nullopt;
}

std::vector<std::string> PrecisionPlan::describe() const {
  const Recipe fallback = uniform(precision_.fallback);
  struct Group {
    const Phase* phase;
    int64_t layers = 0;
    bool head = false;
  };
  std::vector<Group> groups;
  const auto add = [&](const Parameter* weight) {
    for (const Phase& phase : phases_.at(weight)) {
      if (phase.from_step == 1 && phase.recipe == fallback) continue;
      const auto known = std::ranges::find_if(groups, [&](const Group& group) {
        return group.phase->from_step == phase.from_step && group.phase->recipe == phase.recipe;
      });
      Group& group = known != groups.end() ? *known : groups.emplace_back(Group{&phase});
      group.head = weight == head_;
      group.layers += group.head ? 0 : 1;
    }
  };
  std::ranges::for_each(linear_weights_, add);
  if (head_ != nullptr) add(head_);
  std::vector<std::string> lines;
  for (const auto& [phase, layers, head] : groups) {
    std::string which = layers > 0 ? counted(layers, "layer") : "";
    if (head) which += layers > 0 ? " and the head" : "the head";
    if (phase->from_step > 1) which += " from step " + with_commas(phase->from_step);
    lines.push_back(in_words("forward, " + which, phase->recipe.forward, device_));
    lines.push_back(in_words("input gradient", phase->recipe.input_gradient, device_));
    lines.push_back(in_words("weight gradient", phase->recipe.weight_gradient, device_));
  }
  lines.push_back(in_words(groups.empty() ? "every GEMM" : "other GEMMs", fallback.forward, device_));
  for (size_t index = 0; const GemmSpec& product : precision_.attention.products()) {
    const std::string name = fmt::format("attention's {}", kAttentionProductNames[index++]);
    if (product != GemmSpec()) lines.push_back(in_words(name, product, device_));
  }
  if (precision_.logits != DType::fp32 || precision_.residual != DType::fp32 || precision_.gemm_epilogues) {
    lines.push_back(fmt::format("logits in {}, the residual stream in {}{}", precision_.logits,
                                precision_.residual,
                                precision_.gemm_epilogues ? ", with GEMM epilogues" : ""));
  }
  return lines;
}

}  // namespace mantissa
