#include "optim/optimizer.h"

#include <cmath>

#include "kernels/backend.h"
#include "kernels/elementwise.h"
#include "kernels/reduce.h"

namespace mantissa {

Optimizer::Optimizer(FlatParameters& parameters, OptimizerOptions options, const LossScaleOptions& loss_scale)
    : options_(std::move(options)),
      loss_scale_(loss_scale),
      buffers_{.masters = parameters.masters(),
               .gradients = parameters.gradients(),
               .first_moments = kernels::empty_like(parameters.masters()),
               .second_moments = kernels::empty_like(parameters.masters()),
               .working = parameters.rounded(),
               .decays = parameters.decay_mask()},
      state_(Tensor::empty({sizeof(kernels::StepState) / sizeof(float)})) {
  kernels::fill(buffers_.first_moments, 0);
  kernels::fill(buffers_.second_moments, 0);
  *state_.data<kernels::StepState>() = {.used_loss_scale = loss_scale.initial,
                                        .loss_scale = loss_scale.initial};
  state_ = state_.to(parameters.masters().device());
}

Tensor Optimizer::backward_seed(float assumed_count) const {
  Tensor seed = Tensor::scalar(assumed_count, state_.device());
  kernels::binary(kernels::Binary::divide, loss_scales().slice(1, 1), seed, seed);
  return seed;
}

double Optimizer::update(int64_t step, const Tensor& loss_and_count, float assumed_count,
                         const Tensor& non_finite) {
  const double lr = options_.lr(step);
  require(std::isfinite(lr) && lr >= 0, "the learning rate of step {} is {}", step, lr);
  kernels::decide_step(state_, {loss_and_count, kernels::sum_of_squares(buffers_.gradients), non_finite},
                       {.clip = static_cast<float>(options_.clip),
                        .beta1 = options_.beta1,
                        .beta2 = options_.beta2,
                        .min_loss_scale = loss_scale_.min,
                        .max_loss_scale = loss_scale_.max,
                        .growth_interval = loss_scale_.growth_interval,
                        .assumed_count = assumed_count});
  kernels::adamw(buffers_, {lr, options_.beta1, options_.beta2, options_.epsilon, options_.weight_decay},
                 state_);
  return lr;
}

}  // namespace mantissa
