#pragma once

#include <unordered_map>

#include "autograd/quantized_linear.h"

namespace mantissa {

// A `Precision` resolved for one model: which recipe each weight matrix uses in which steps, and the state of
// the delayed scales.
class PrecisionPlan : NonCopyable {
 public:
  PrecisionPlan(Precision precision, const std::vector<Parameter*>& parameters, Device device);

  // The weight's layer in the current context's plan. Without a plan, or under an `Autocast` of another dtype
  // than the plan's, it is a layer that only rounds to the autocast dtype.
  static std::shared_ptr<QuantizedLinear> layer_for(Parameter& weight);
  // The format of GEMMs that have no weight: the plan's fallback, or in those two cases the autocast dtype.
  static QuantSpec fallback_format();
  // Null without a plan, or under an `Autocast` of another dtype.
  static const Precision* precision_in_force();
  static DType logits_dtype();
  static DType residual_dtype();

  // Selects the recipes of `step`. A new plan starts at step 1.
  void enter_step(int64_t step) { step_ = step; }
  // The latest step, up to the current one, at which any layer's recipe began.
  int64_t last_change() const { return *std::prev(changes_.upper_bound(step_)); }
  // Whether some delayed scale is first used in this step, and so has no amax history.
  bool starts_delayed_scales() const;

  const Precision& precision() const { return precision_; }
  ScaleTable& scales() { return scales_; }
  void forget_weights();
  // The weight's recipe in the current step. Null unless the weight is a matrix.
  const Recipe* recipe_of(const Parameter& weight) const;
  // The layer that applies that recipe, which must exist.
  const QuantizedLinear& layer_of(const Parameter& weight) const;
  std::optional<kernels::QuantizeRequest> request_for_slices(const Parameter& weight) const;

  // One line for each GEMM, with its operands' formats and how this device multiplies them.
  std::vector<std::string> describe() const;

 private:
  struct Phase {
    int64_t from_step;
    Recipe recipe;
    std::shared_ptr<QuantizedLinear> layer{};
  };

  static const PrecisionPlan* in_force();
  std::vector<Phase> phases_of(const Parameter& weight, bool in_tail) const;
  const Phase* phase_of(const Parameter& weight) const;

  Precision precision_;
  Device device_;
  ScaleTable scales_;
  std::vector<const Parameter*> linear_weights_;
  const Parameter* head_ = nullptr;  // set if the head takes the recipe
  std::unordered_map<const Parameter*, std::vector<Phase>> phases_;
  std::set<int64_t> changes_{1}, starts_of_delayed_scales_;
  int64_t step_ = 1;
};

// The name that layer patterns match, such as "blocks.0.mlp.up". Empty unless `weight` is a matrix with
// `Coverage::recipe`.
std::string layer_name(const Parameter& weight);
bool names_layer(const std::vector<std::string>& patterns, const Parameter& weight);
// Throws if a pattern matches no linear layer.
void require_matching_layers(std::string_view origin, const std::vector<std::string>& patterns,
                             const std::vector<Parameter*>& weights);

}  // namespace mantissa
