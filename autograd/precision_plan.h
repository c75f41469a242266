#pragma once

#include <unordered_map>

#include "autograd/layer_plan.h"

namespace mantissa {

// A precision resolved for one model: which recipe each matrix takes, and the state of its scales.
class PrecisionPlan : Pinned {
 public:
  PrecisionPlan(Precision precision, const std::vector<Parameter*>& parameters, Device device);

  // The plan of the current pass. Outside one, or under another `Autocast`, plain rounding to that dtype.
  static std::shared_ptr<LayerPlan> layer_for(Parameter& weight);
  // The same for products that have no weight.
  static QuantSpec fallback_format();

  const Precision& precision() const { return precision_; }
  ScaleTable& scales() { return scales_; }
  void forget_weights();
  std::optional<kernels::Reading> reading_by_slices(const Parameter& weight) const;

  // Each GEMM's operands and how this device multiplies them, a line each.
  std::vector<std::string> describe() const;

 private:
  static const PrecisionPlan* in_force();

  Precision precision_;
  Device device_;
  ScaleTable scales_;
  std::unordered_map<const Parameter*, std::shared_ptr<LayerPlan>> layers_;
  int64_t covered_layers_ = 0;
};

}  // namespace mantissa
