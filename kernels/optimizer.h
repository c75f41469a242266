#pragma once

// `state` is a tensor with the bytes of a `StepState`.

#include "core/tensor.h"
#include "kernels/step_state.h"

namespace mantissa::kernels {

struct StepEvidence {
  Tensor loss_and_count;    // FP32, summed over all passes and ranks
  Tensor gradient_squares;  // FP32
  Tensor non_finite;        // int32
};

// Runs `decide_step` on the device.
void decide_step(const Tensor& state, const StepEvidence& evidence, const StepRule& rule);

// Flat buffers of one length, which is a multiple of `kGranule`.
struct AdamWBuffers {
  static constexpr int64_t kGranule = 64;

  Tensor masters, gradients, first_moments, second_moments;  // FP32
  Tensor working;  // optional: receives the new masters, rounded to its dtype
  Tensor decays;   // a byte for each granule: whether weight decay applies
};

// The moments of a weight without gradient decay for ever. Below this they become zero, before they turn
// subnormal and slow; an update that small is far below a weight's last bit.
constexpr float kSmallestMoment = 0x1p-110F;

struct AdamWSettings {
  double beta1, beta2, epsilon, weight_decay;
};

// PyTorch's AdamW, at the state's rate and on the gradients times its factor. It changes nothing if the step
// is skipped.
void adamw(const AdamWBuffers& buffers, const AdamWSettings& settings, const Tensor& state);

// Moves the FP32 `masters` by the state's `pull_rate` of the way to `targets`, unless the step is skipped.
void pull_toward(const Tensor& masters, const Tensor& targets, const Tensor& state);

class OptimizerKernels {
 public:
  static const OptimizerKernels& cpu();
  static const OptimizerKernels& cuda();
  virtual ~OptimizerKernels() = default;

  virtual void decide_step(const Tensor& state, const StepEvidence& evidence, const StepRule& rule) const = 0;
  virtual void adamw(const AdamWBuffers& buffers, const AdamWSettings& settings,
                     const Tensor& state) const = 0;
  virtual void pull_toward(const Tensor& masters, const Tensor& targets, const Tensor& state) const = 0;
};

}  // namespace mantissa::kernels
