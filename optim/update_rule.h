#pragma once

#include <memory>
#include <string>
#include <vector>

#include "autograd/parameter.h"
#include "optim/flat_array.h"
#include "optim/options.h"

namespace mantissa {

// The part of this rank's slice of a unit that one parameter group covers. Its tensors are flat, and it may
// begin or end inside a parameter.
struct ParameterSlice {
  Tensor masters, gradients;
  Tensor working;             // if defined, it must receive the new master weights, rounded to its dtype
  std::vector<Tensor> state;  // FP32 and zero at first, one for each name in the rule's `state`
  Tensor decays;              // a byte for each granule of 64 elements: whether weight decay applies
  double lr_scale, weight_decay;
  Tensor proposal{};  // only for a `MatrixRule`, which gets no masters, working weights or decays
};

// How gradients become updates. To add a rule, write a file in rules/ and give it a row in update_rule.cpp.
// The `step_state` is that of `StepControl`. A rule must change nothing in a step that it marks as skipped,
// and must not read it on the host, so that a CUDA graph can hold the update.
class UpdateRule {
 public:
  // Throws with the list of known rules.
  static std::unique_ptr<UpdateRule> named(std::string_view name, const OptimizerOptions& options,
                                           Device device);
  virtual ~UpdateRule() = default;

  struct State {
    std::string name;  // checkpoints store it
    FlatArray::Form lean_form;
  };

  // The arrays that the rule keeps beside the master weights.
  virtual std::vector<State> state() const = 0;
  // Runs once in each step, before the calls of `update`.
  virtual void begin_step(const Tensor& /*step_state*/) {}
  virtual void update(const ParameterSlice& slice, const Tensor& step_state) = 0;
  // The direction of the last update of some weights, from their `state` and up to a factor that all weights
  // share.
  virtual Tensor last_direction(const std::vector<Tensor>& state) const = 0;
};

// A rule that needs each matrix whole. Its `update` leaves the masters alone, and writes the slice's
// `proposal`. The ranks' proposals are then gathered, and the weights descend along the `direction` made of
// them.
class MatrixRule : public UpdateRule {
 public:
  // Both are FP32, with the parameter's shape. `compute` is the dtype of the run's activations.
  virtual Tensor direction(const Parameter& parameter, const Tensor& proposal, DType compute) const = 0;
  // The operations that `direction` takes, by which the matrices are dealt out to the ranks.
  virtual double flops(const Parameter& parameter) const = 0;
};

}  // namespace mantissa
