#include "optim/optimizer.h"

#include "core/device_runtime.h"
#include "kernels/backend.h"
#include "kernels/elementwise.h"

namespace mantissa {

Optimizer::Optimizer(const std::vector<FlatUnit>& units, OptimizerOptions options,
                     const LossScaleOptions& loss_scale)
    : options_(std::move(options)),
      loss_scale_(loss_scale),
      state_(Tensor::empty({sizeof(kernels::StepState) / sizeof(float)}, DType::fp32,
                           units.at(0).masters.device())) {
  for (const FlatUnit& unit : units) {
    const auto zeros = [&] { return flat_zeros(unit.masters.elements(), DType::fp32, state_.device()); };
    buffers_.push_back({unit.masters, unit.gradients, zeros(), zeros(), unit.rounded, unit.decay_mask()});
  }
  set_state({.used_loss_scale = loss_scale.initial, .loss_scale = loss_scale.initial});
}

void Optimizer::set_state(const kernels::StepState& state) {
  const Tensor bytes = Tensor::empty(state_.shape());
  *bytes.data<kernels::StepState>() = state;
  state_.copy_from(bytes);
}

void Optimizer::begin_step(const kernels::StepInputs& inputs) {
  runtime_of(state_.device())
      .upload(reinterpret_cast<std::byte*>(this->inputs()), reinterpret_cast<const std::byte*>(&inputs),
              sizeof inputs);
}

Tensor Optimizer::backward_seed(float assumed_count) const {
  Tensor seed = Tensor::scalar(assumed_count, state_.device());
  kernels::binary(kernels::Binary::divide, loss_scales().slice(1, 1), seed, seed);
  return seed;
}

void Optimizer::decide(const kernels::StepEvidence& evidence, float assumed_count) {
  kernels::decide_step(state_, evidence,
                       {.clip = static_cast<float>(options_.clip),
                        .beta1 = options_.beta1,
                        .beta2 = options_.beta2,
                        .min_loss_scale = loss_scale_.min,
                        .max_loss_scale = loss_scale_.max,
                        .growth_interval = loss_scale_.growth_interval,
                        .assumed_count = assumed_count});
}

void Optimizer::update() {
  for (const kernels::AdamWBuffers& unit : buffers_) {
    kernels::adamw(unit, {options_.beta1, options_.beta2, options_.epsilon, options_.weight_decay}, state_);
  }
}

}  // namespace mantissa
