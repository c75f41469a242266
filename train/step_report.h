#pragma once

#include <functional>
#include <string>
#include <vector>

#include "core/tensor.h"

namespace mantissa {

// How many of a step's tokens each expert of a layer got.
struct ExpertLoad {
  std::string layer;
  std::vector<int64_t> tokens;
};

// The results of one step, the same on every rank. Reading any but `step` and `lr` waits for the device to
// finish the step.
class StepReport {
 public:
  int64_t step() const { return step_; }  // counts from 1
  double lr() const { return lr_; }
  float loss() const;
  float grad_norm() const;   // before clipping
  float loss_scale() const;  // the scale that this step used
  bool skipped() const;
  int64_t skipped_steps() const;  // so far
  int64_t skips_in_a_row() const;
  const std::vector<ExpertLoad>& expert_loads() const { return expert_loads_; }  // empty for a dense model

 private:
  friend class Trainer;
  StepReport(int64_t step, double lr, const Tensor& state);
  bool held() const;

  int64_t step_;
  double lr_;
  int64_t samples_before_ = 0, scale_commits_before_ = 0;  // where the run returns to if the step is held
  std::function<const std::byte*()> state_;
  std::vector<ExpertLoad> expert_loads_;
};

}  // namespace mantissa
