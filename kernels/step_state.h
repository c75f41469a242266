#pragma once

// What an optimiser step decides. It lives on the device, so that no step has to wait for the host.

#include <cmath>

#include "core/host_device.h"

namespace mantissa::kernels {

// What the host says of a step before it starts. Kernels read it from memory, so a recorded step can run
// again.
struct StepInputs {
  uint64_t step = 0;  // from 0, for noise
  double lr = 0;
  float pull_rate = 0;
};

struct StepState {
  float used_loss_scale = 1;  // by the step that has just ended
  float loss_scale = 1;       // for the next
  float loss = 0;
  float gradient_norm = 0;    // before clipping
  float gradient_factor = 0;  // takes the summed gradients to clipped means
  float first_correction = 1;
  float second_correction = 1;  // Adam's bias corrections: 1 - β₁ⁿ and the root of 1 - β₂ⁿ
  int32_t skipped = 0;
  int32_t skips_in_a_row = 0;
  int32_t clean_steps = 0;  // since the loss scale last changed
  int64_t updates = 0;
  int64_t skipped_steps = 0;
  StepInputs inputs{};
};

// Without loss scaling, both bounds are 1.
struct StepRule {
  float clip;  // 0 for none
  double beta1, beta2;
  float min_loss_scale, max_loss_scale;
  int32_t growth_interval;
  // Backward started from loss scale / this number, since the true count of targets was not yet known.
  float assumed_count;
};

struct StepTotals {
  float loss_sum;
  float count;
  float gradient_squares;
  bool met_non_finite;
};

MANTISSA_HOST_DEVICE void decide_step(StepState& state, const StepTotals& totals, const StepRule& rule) {
  const float count = totals.count > 0 ? totals.count : 1;
  const float unscale = rule.assumed_count / count / state.loss_scale;
  state.used_loss_scale = state.loss_scale;
  state.loss = totals.loss_sum / count;
  state.gradient_norm = std::sqrt(totals.gradient_squares) * unscale;
  state.skipped = totals.met_non_finite || !is_finite(state.gradient_norm) || !is_finite(state.loss) ? 1 : 0;
  if (state.skipped != 0) {
    ++state.skipped_steps;
    ++state.skips_in_a_row;
    state.clean_steps = 0;
    state.loss_scale = larger(state.loss_scale / 2, rule.min_loss_scale);
    return;
  }
  state.skips_in_a_row = 0;
  if (++state.clean_steps >= rule.growth_interval) {
    state.clean_steps = 0;
    state.loss_scale = smaller(state.loss_scale * 2, rule.max_loss_scale);
  }
  const auto updates = static_cast<double>(++state.updates);
  state.first_correction = static_cast<float>(1 - std::pow(rule.beta1, updates));
  state.second_correction = static_cast<float>(std::sqrt(1 - std::pow(rule.beta2, updates)));
  state.gradient_factor =
      unscale * (rule.clip > 0 ? smaller(rule.clip / (state.gradient_norm + 1e-6F), 1.0F) : 1.0F);
}

}  // namespace mantissa::kernels
