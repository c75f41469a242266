#pragma once

#include <map>

#include "autograd/precision_plan.h"
#include "kernels/optimizer.h"
#include "optim/flat_unit.h"
#include "optim/options.h"

namespace mantissa {

// The two methods that settle master weights on their forward GEMM's grid late in a run: the pull and
// OsciReset.
class GridSettling {
 public:
  static constexpr std::array<std::string_view, 3> kStateNames{"oscillation_master", "oscillation_rounded",
                                                               "oscillation_score"};

  // What one step does.
  struct Step {
    static constexpr int kKinds = 8;

    static Step of(const Precision& precision, const Schedule& lr, int64_t step);
    // Steps of one kind run the same kernels. Those of kind 0 run none.
    int kind() const { return (pull_rate > 0 ? 1 : 0) + (phase ? 2 + 2 * static_cast<int>(*phase) : 0); }

    float pull_rate = 0;  // the fraction of the distance to their rounded values that the weights move
    std::optional<kernels::Oscillation::Phase> phase{};
  };

  // The arguments must outlive this object.
  GridSettling(const std::vector<FlatUnit>& units, const PrecisionPlan& plan);

  // Runs before the update, on the grid that this step's forward GEMMs used. Nothing changes if `step_state`
  // marks the step as skipped. All ranks must call it.
  void apply(const Step& step, const Tensor& step_state, bool keeps_zeros) const;
  // Whether the precision keeps OsciReset's arrays for the parameter.
  static bool has_state(const Parameter& parameter, const Precision& precision);
  // OsciReset's arrays for the parameter, if it has any.
  std::span<const StateArray> state_of(const Parameter& parameter) const;

 private:
  Tensor grid_of(const FlatUnit& unit, const FlatUnit::Segment& segment) const;

  const std::vector<FlatUnit>& units_;
  const PrecisionPlan& plan_;
  std::map<const Parameter*, std::vector<StateArray>> states_;
};

}  // namespace mantissa
