#include "kernels/optimizer.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/optimizer.cpp"
#include <hwy/foreach_target.h>

#include "kernels/cpu/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace mantissa::cpu::HWY_NAMESPACE {
namespace {

using kernels::AdamCorrections;
using kernels::AdamWBuffers;
using kernels::StepState;

HWY_INLINE Floats without_dust(Floats moment) {
  return hn::IfThenZeroElse(hn::Abs(moment) < splat(kernels::kSmallestMoment), moment);
}

// Calls `body(index, count)` for each vector of a flat tensor, in parallel.
template <class Body>
void for_vectors(const Tensor& flat, const Body& body) {
  parallel_ranges(flat.elements(), kTaskElements, [&](int64_t first, int64_t last) {
    for_lanes(last - first, [&](int64_t i, auto count) MANTISSA_INLINE { body(first + i, count); });
  });
}

class Optimizer final : public kernels::OptimizerKernels {
 public:
  void decide_step(const Tensor& state, const kernels::StepEvidence& evidence,
                   const kernels::StepRule& rule) const override {
    const std::span<float> totals = evidence.loss_and_count.floats();
    kernels::decide_step(
        *state.data<StepState>(),
        {totals[0], totals[1], evidence.gradient_squares.item(), evidence.non_finite.ints()[0] != 0}, rule);
  }

  void adam_corrections(const Tensor& state, double beta1, double beta2, const Tensor& out) const override {
    *out.data<AdamCorrections>() = AdamCorrections::after(state.data<StepState>()->updates, beta1, beta2);
  }

  void adamw(const AdamWBuffers& buffers, const kernels::AdamWSettings& settings, const Tensor& corrections,
             const Tensor& state) const override {
    const StepState step = *state.data<StepState>();
    if (step.skipped != 0) return;
    const AdamCorrections correction = *corrections.data<AdamCorrections>();
    const double lr = step.inputs.lr * settings.lr_scale;
    parallel_ranges(buffers.masters.elements(), kTaskElements, [&](int64_t first, int64_t last) {
      const auto constant = [](double value) MANTISSA_INLINE { return splat(static_cast<float>(value)); };
      const Floats factor = splat(step.gradient_factor);
      const Floats first_share = constant(1 - settings.beta1);
      const Floats beta2 = constant(settings.beta2);
      const Floats second_share = constant(1 - settings.beta2);
      const Floats root_correction = splat(1 / correction.second);
      const Floats epsilon = constant(settings.epsilon);
      const Floats step_size = constant(lr / correction.first);
      const Floats shrink = constant(1 - lr * settings.weight_decay);
      float* masters = buffers.masters.data<float>();
      float* means = buffers.first_moments.data<float>();
      float* squares = buffers.second_moments.data<float>();
      const float* gradients = buffers.gradients.data<float>();
      const uint8_t* decays = buffers.decays.data<uint8_t>();
      const Values working(buffers.working);
      for (int64_t i = first; i < last; i += kLanes) {
        const Floats gradient = load(gradients + i) * factor;
        const Floats mean =
            without_dust(hn::MulAdd(gradient - load(means + i), first_share, load(means + i)));
        const Floats square =
            without_dust(hn::MulAdd(gradient * second_share, gradient, load(squares + i) * beta2));
        const Floats kept = load(masters + i) * (decays[i / AdamWBuffers::kGranule] != 0 ? shrink : splat(1));
        const Floats master =
            hn::NegMulAdd(step_size, mean / hn::MulAdd(hn::Sqrt(square), root_correction, epsilon), kept);
        store(mean, means + i);
        store(square, squares + i);
        store(master, masters + i);
        if (working) working.store(i, master);
      }
    });
  }

  void pull_toward(const Tensor& masters, const Tensor& targets, const Tensor& state) const override {
    if (state.data<StepState>()->skipped != 0) return;
    const float rate = state.data<StepState>()->inputs.pull_rate;
    const Values own(masters), wanted(targets);
    for_vectors(masters, [&](int64_t i, auto count) MANTISSA_INLINE {
      own.store(i, hn::MulAdd(wanted.load(i) - own.load(i), splat(rate), own.load(i)), count);
    });
  }

  void nesterov(const Tensor& gradients, const Tensor& momenta, float beta, const Tensor& ahead,
                const Tensor& state) const override {
    const StepState step = *state.data<StepState>();
    if (step.skipped != 0) return ahead.zero();
    const Values sums(gradients), means(momenta), out(ahead);
    for_vectors(gradients, [&](int64_t i, auto count) MANTISSA_INLINE {
      const Floats share = sums.load(i, count) * splat(step.gradient_factor) * splat(1 - beta);
      const Floats mean = without_dust(hn::MulAdd(means.load(i, count), splat(beta), share));
      means.store(i, mean, count);
      out.store(i, hn::MulAdd(mean, splat(beta), share), count);
    });
  }

  void matrix_polynomial(const Tensor& matrix, const Tensor& squared, const kernels::Polynomial& coefficients,
                         const Tensor& out) const override {
    const int64_t size = matrix.rows();
    parallel_ranges(size, rows_per_task(size), [&](int64_t first, int64_t last) {
      for (int64_t row = first; row < last; ++row) {
        const Values once = Values(matrix) + row * size, twice = Values(squared) + row * size,
                     to = Values(out) + row * size;
        for_lanes(size, [&](int64_t i, auto count) MANTISSA_INLINE {
          const auto on_diagonal = hn::RebindMask(kFloats, hn::Iota(kInts, 0) == splat_bits(row - i));
          const Floats linear = hn::MulAdd(once.load(i), splat(coefficients.b),
                                           hn::IfThenElseZero(on_diagonal, splat(coefficients.a)));
          to.store(i, hn::MulAdd(twice.load(i), splat(coefficients.c), linear), count);
        });
      }
    });
  }

  void descend(const kernels::Descent& descent, const Tensor& state) const override {
    if (state.data<StepState>()->skipped != 0) return;
    const double lr = state.data<StepState>()->inputs.lr * descent.lr_scale;
    const auto rate = static_cast<float>(lr), shrink = static_cast<float>(1 - lr * descent.weight_decay);
    const Values masters(descent.masters), direction(descent.direction), working(descent.working);
    for_vectors(descent.masters, [&](int64_t i, auto count) MANTISSA_INLINE {
      const Floats master = hn::NegMulAdd(splat(rate), direction.load(i), masters.load(i) * splat(shrink));
      masters.store(i, master, count);
      if (working) working.store(i, master, count);
    });
  }

  void track_oscillation(const kernels::Oscillation& oscillation, const Tensor& state) const override {
    using Phase = kernels::Oscillation::Phase;
    if (state.data<StepState>()->skipped != 0) return;
    float* masters = oscillation.masters.data<float>();
    float* last_masters = oscillation.last_masters.data<float>();
    float* last_rounded = oscillation.last_rounded.data<float>();
    float* scores = oscillation.scores.data<float>();
    const float* rounded = oscillation.rounded.data<float>();
    const Phase phase = oscillation.phase;
    parallel_ranges(oscillation.masters.elements(), kTaskElements, [&, phase](int64_t first, int64_t last) {
      for (int64_t i = first; i < last; ++i) {
        const float added = kernels::oscillation_of(masters[i] - last_masters[i],
                                                    rounded[i] - last_rounded[i], oscillation.threshold);
        scores[i] = phase == Phase::start ? 0 : scores[i] + added;
        last_masters[i] = masters[i];
        last_rounded[i] = rounded[i];
        if (phase == Phase::reset && scores[i] > 0) masters[i] = rounded[i];
      }
    });
  }
};

}  // namespace

MANTISSA_IMPLEMENT(OptimizerKernels, Optimizer)

}  // namespace mantissa::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
MANTISSA_DISPATCH(OptimizerKernels)
#endif
