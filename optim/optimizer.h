#pragma once

#include "kernels/optimizer.h"
#include "optim/flat_parameters.h"
#include "optim/options.h"

namespace mantissa {

// The end of a step: unscale, skip or clip, AdamW, and the next loss scale. All of it is decided on the
// device.
class Optimizer : Pinned {
 public:
  Optimizer(FlatParameters& parameters, OptimizerOptions options, const LossScaleOptions& loss_scale);

  // The bytes of a `kernels::StepState`.
  const Tensor& state() const { return state_; }
  // The loss scale of the last step, then that of the next.
  Tensor loss_scales() const { return state_.slice(0, 2); }

  // What backward starts from. Dividing by the expected count of the loss's terms keeps 16-bit gradients in
  // range; `update` corrects it to the true count.
  Tensor backward_seed(float assumed_count) const;

  // The gradients, totals and flag are those of the whole batch. Returns the step's learning rate.
  double update(int64_t step, const Tensor& loss_and_count, float assumed_count, const Tensor& non_finite);

 private:
  OptimizerOptions options_;
  LossScaleOptions loss_scale_;
  kernels::AdamWBuffers buffers_;
  Tensor state_;
};

}  // namespace mantissa
