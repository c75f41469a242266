#pragma once

// In every function here, `state` is a tensor that holds the bytes of a `StepState`.

#include "core/tensor.h"
#include "kernels/step_state.h"

namespace mantissa::kernels {

struct StepEvidence {
  Tensor loss_and_count;    // FP32, summed over all micro-batches and ranks
  Tensor gradient_squares;  // FP32
  Tensor non_finite;        // int32
};

// Runs `decide_step` on the device.
void decide_step(const Tensor& state, const StepEvidence& evidence, const StepRule& rule);

// Flat buffers of one length, which is a multiple of `kGranule`.
struct AdamWBuffers {
  static constexpr int64_t kGranule = 64;

  Tensor masters, gradients, first_moments, second_moments;  // FP32
  Tensor working;  // optional: receives the new master weights, rounded to its dtype
  Tensor decays;   // a byte for each granule: whether weight decay applies
};

// The moments of a weight that gets no gradient decay for ever. They are flushed to zero below this value,
// before they turn subnormal and slow. An update that small is far below a weight's last bit.
constexpr float kSmallestMoment = 0x1p-110F;

struct AdamWSettings {
  double beta1, beta2, epsilon, weight_decay;
  double lr_scale = 1;  // multiplies the learning rate in the step's state
};

// Adam's bias corrections after n updates: 1 - β₁ⁿ, and the square root of 1 - β₂ⁿ.
struct AdamCorrections {
  MANTISSA_HOST_DEVICE static AdamCorrections after(int64_t updates, double beta1, double beta2) {
    const auto count = static_cast<double>(updates);
    return {static_cast<float>(1 - std::pow(beta1, count)),
            static_cast<float>(std::sqrt(1 - std::pow(beta2, count)))};
  }

  float first, second;
};

// Writes the step's `AdamCorrections` to the two floats of `out`. Only the device knows how many steps were
// skipped.
void adam_corrections(const Tensor& state, double beta1, double beta2, const Tensor& out);

// PyTorch's AdamW, with the learning rate in `state`, on the gradients times the state's `gradient_factor`.
// It changes nothing if the step is skipped.
void adamw(const AdamWBuffers& buffers, const AdamWSettings& settings, const Tensor& corrections,
           const Tensor& state);

// Moves the FP32 `masters` toward `targets` by the fraction `pull_rate` in `state`, unless the step is
// skipped.
void pull_toward(const Tensor& masters, const Tensor& targets, const Tensor& state);

// Nesterov momentum on flat FP32 tensors, with the gradients g times the state's `gradient_factor`. It sets
// m = β·m + (1 − β)·g, and writes (1 − β)·g + β·m to `ahead`. A skipped step leaves m alone and writes zeros.
void nesterov(const Tensor& gradients, const Tensor& momenta, float beta, const Tensor& ahead,
              const Tensor& state);

// a·I + b·A + c·A², for a square matrix and its square of the same dtype.
struct Polynomial {
  float a, b, c;
};
Tensor matrix_polynomial(const Tensor& matrix, const Tensor& squared, const Polynomial& coefficients);

struct Descent {
  Tensor masters, direction;  // flat and FP32
  Tensor working;             // optional, as in `AdamWBuffers`
  double weight_decay, lr_scale;
};

// Sets w = (1 − lr·decay)·w − lr·direction, unless the step is skipped.
void descend(const Descent& descent, const Tensor& state);

// One step of OsciReset, on flat FP32 tensors.
struct Oscillation {
  // `start` only notes the values. `watch` also adds this step's moves to the score, and `reset` then sets
  // each master whose score is positive to its rounded value.
  enum class Phase : uint8_t { start, watch, reset };

  Tensor masters, rounded;
  Tensor last_masters, last_rounded, scores;
  float threshold;
  Phase phase;
};

// What one step adds to a weight's score. Their sum is positive if the rounded value has travelled more than
// `threshold` times as far as the master.
MANTISSA_HOST_DEVICE float oscillation_of(float master_move, float rounded_move, float threshold) {
  return fabsf(rounded_move) - threshold * fabsf(master_move);
}

// It changes nothing if the step is skipped.
void track_oscillation(const Oscillation& oscillation, const Tensor& state);

class OptimizerKernels {
 public:
  static const OptimizerKernels& cpu();
  static const OptimizerKernels& cuda();
  virtual ~OptimizerKernels() = default;

  virtual void decide_step(const Tensor& state, const StepEvidence& evidence, const StepRule& rule) const = 0;
  virtual void adam_corrections(const Tensor& state, double beta1, double beta2, const Tensor& out) const = 0;
  virtual void adamw(const AdamWBuffers& buffers, const AdamWSettings& settings, const Tensor& corrections,
                     const Tensor& state) const = 0;
  virtual void pull_toward(const Tensor& masters, const Tensor& targets, const Tensor& state) const = 0;
  virtual void nesterov(const Tensor& gradients, const Tensor& momenta, float beta, const Tensor& ahead,
                        const Tensor& state) const = 0;
  virtual void matrix_polynomial(const Tensor& matrix, const Tensor& squared, const Polynomial& coefficients,
                                 const Tensor& out) const = 0;
  virtual void descend(const Descent& descent, const Tensor& state) const = 0;
  virtual void track_oscillation(const Oscillation& oscillation, const Tensor& state) const = 0;
};

}  // namespace mantissa::kernels
