#pragma once

#include <map>

#include "optim/flat_unit.h"
#include "optim/update_rule.h"

namespace mantissa {

// Applies each parameter's update rule to this rank's slices, and owns the rules' state. A parameter group is
// a range within the units and never recuts them, since their boundaries fix the order of the gradients'
// sums.
class Optimizer : NonCopyable {
 public:
  // Lean state is decoded for this many elements at a time.
  static constexpr int64_t lean_chunk_on(Device device) {
    return int64_t{1} << (device == Device::cpu ? 15 : 22);
  }

  // The units must outlive the optimiser, and their gradients must already be allocated.
  Optimizer(const std::vector<FlatUnit>& units, const OptimizerOptions& options, DType compute);

  // The bytes of state that a rule keeps for each weight.
  static double bytes_per_weight(std::string_view rule, OptimizerState state);
  // The names of the arrays that a rank which holds the parameter keeps for it.
  static std::vector<std::string> state_names(const Parameter& parameter, const OptimizerOptions& options);
  // How much state the constructor would allocate.
  static double state_bytes(const std::vector<FlatUnit>& units, const OptimizerOptions& options);

  // `step_state` is that of `StepControl`. Nothing changes if it marks the step as skipped. All ranks must
  // call it.
  // With `keeps_zeros`, the caller has masked the gradients, and a whole matrix's direction is masked too.
  void update(const Tensor& step_state, bool keeps_zeros = false);
  const std::vector<StateArray>& state_of(const Parameter& parameter) const { return states_.at(&parameter); }

  // The last update of this rank's elements of the parameter, up to a factor that all parameters share.
  Tensor last_direction(const Parameter& parameter) const;

 private:
  using Segments = std::span<const FlatUnit::Segment>;

  // Consecutive elements of this rank's slice of a unit, which share their rule and their settings. For a
  // `MatrixRule`, they are those of one segment.
  struct Range {
    UpdateRule* rule;
    const FlatUnit* unit;
    const FlatUnit::Segment* segment;
    int64_t first, count;
    std::vector<FlatArray> state;
    Tensor decays;
    double lr_scale, weight_decay;
  };

  UpdateRule& rule_for(const Parameter& parameter, const OptimizerOptions& options, Device device);
  void add_range(const FlatUnit& unit, Segments segments, const OptimizerOptions& options);
  static void update_in_chunks(const Range& range, const Tensor& step_state);
  Tensor whole_proposal(const Range& range, const Tensor& step_state) const;
  void update_matrices(std::span<const Range> round, const Tensor& step_state, bool keeps_zeros) const;

  DType compute_;
  std::map<std::string, std::unique_ptr<UpdateRule>> rules_;
  std::vector<Range> ranges_, matrices_;
  std::map<const Parameter*, std::vector<StateArray>> states_;
  std::map<const Parameter*, std::pair<const UpdateRule*, double>> rules_and_lr_scales_;
};

// Throws if a group names an unknown rule, or has a pattern that matches none of the trained `parameters`, or
// if the optimiser's rule finds nothing to train.
void require_groups_fit(const OptimizerOptions& options, const std::vector<Parameter*>& parameters);

}  // namespace mantissa
