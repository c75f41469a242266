#include "kernels/optimizer.h"

#include "kernels/cuda/values.h"

namespace mantissa::cuda {
namespace {

using kernels::AdamCorrections;
using kernels::AdamWBuffers;
using kernels::StepState;

__global__ void decide_kernel(StepState* state, const float* loss_and_count, const float* squares,
                              const int32_t* non_finite, kernels::StepRule rule) {
  kernels::decide_step(*state, {loss_and_count[0], loss_and_count[1], *squares, *non_finite != 0}, rule);
}

__global__ void corrections_kernel(const StepState* state, double beta1, double beta2, AdamCorrections* out) {
  *out = AdamCorrections::after(state->updates, beta1, beta2);
}

struct AdamW {
  Values masters, gradients, means, squares, working;
  const uint8_t* decays;
  int64_t elements;
  float first_share, beta2, second_share, epsilon;
  double weight_decay, lr_scale;
  const AdamCorrections* corrections;
};

__device__ float without_dust(float moment) { return fabsf(moment) < kernels::kSmallestMoment ? 0 : moment; }

__global__ void adamw_kernel(AdamW adam, const StepState* state) {
  const auto [first, count] = flat_place(adam.elements);
  if (count == 0 || state->skipped != 0) return;
  const std::array stored{adam.gradients.fetch(first, count), adam.means.fetch(first, count),
                          adam.squares.fetch(first, count), adam.masters.fetch(first, count)};
  const double lr = state->inputs.lr * adam.lr_scale;
  const float shrink =
      adam.decays[first / AdamWBuffers::kGranule] != 0 ? static_cast<float>(1 - lr * adam.weight_decay) : 1;
  const float factor = state->gradient_factor;
  const float root_correction = 1 / adam.corrections->second;
  const float step_size = static_cast<float>(lr) / adam.corrections->first;

  const auto fp32 = [&](int buffer, int i) { return float_of(words_of(stored[buffer])[i]); };
  Pack means;
  Pack squares;
  Pack masters;
  unrolled([&](int i) {
    const float gradient = fp32(0, i) * factor;
    means[i] = without_dust(fmaf(gradient - fp32(1, i), adam.first_share, fp32(1, i)));
    squares[i] = without_dust(fmaf(gradient * adam.second_share, gradient, fp32(2, i) * adam.beta2));
    masters[i] = fmaf(-step_size, means[i] / fmaf(sqrtf(squares[i]), root_correction, adam.epsilon),
                      fp32(3, i) * shrink);
  });
  adam.means.store(first, count, means);
  adam.squares.store(first, count, squares);
  adam.masters.store(first, count, masters);
  if (adam.working) adam.working.store(first, count, masters);
}

__global__ void pull_kernel(Values masters, Values targets, int64_t elements, const StepState* state) {
  const auto [first, count] = flat_place(elements);
  if (count == 0 || state->skipped != 0) return;
  const Stored stored_targets = targets.fetch(first, count);
  const Pack own = masters.load(first, count);
  const float rate = state->inputs.pull_rate;
  const Pack wanted = targets.decode(stored_targets);
  masters.store(first, count, pack_of([&](int i) { return fmaf(wanted[i] - own[i], rate, own[i]); }));
}

__global__ void nesterov_kernel(Values gradients, Values momenta, float beta, Values ahead, int64_t elements,
                                const StepState* state) {
  const auto [first, count] = flat_place(elements);
  if (count == 0) return;
  if (state->skipped != 0) return ahead.store(first, count, {});
  const Stored stored = momenta.fetch(first, count);
  const Pack sums = gradients.load(first, count), before = momenta.decode(stored);
  const float factor = state->gradient_factor;
  const Pack shares = pack_of([&](int i) { return sums[i] * factor * (1 - beta); });
  const Pack means = pack_of([&](int i) { return without_dust(fmaf(before[i], beta, shares[i])); });
  momenta.store(first, count, means);
  ahead.store(first, count, pack_of([&](int i) { return fmaf(means[i], beta, shares[i]); }));
}

__global__ void polynomial_kernel(MatrixGrid grid, Values matrix, Values squared, kernels::Polynomial of,
                                  Values out) {
  const Place place = grid.place();
  const int64_t first = place.row * grid.columns + place.column;
  const Pack once = matrix.load(first, place.count), twice = squared.load(first, place.count);
  out.store(first, place.count, pack_of([&](int i) {
              return fmaf(twice[i], of.c, fmaf(once[i], of.b, place.column + i == place.row ? of.a : 0));
            }));
}

__global__ void descend_kernel(Values masters, Values direction, Values working, int64_t elements,
                               double weight_decay, double lr_scale, const StepState* state) {
  const auto [first, count] = flat_place(elements);
  if (count == 0 || state->skipped != 0) return;
  const double lr = state->inputs.lr * lr_scale;
  const auto rate = static_cast<float>(lr), shrink = static_cast<float>(1 - lr * weight_decay);
  const Stored stored = direction.fetch(first, count);
  const Pack before = masters.load(first, count), moves = direction.decode(stored);
  const Pack after = pack_of([&](int i) { return fmaf(-rate, moves[i], before[i] * shrink); });
  masters.store(first, count, after);
  if (working) working.store(first, count, after);
}

struct Oscillation {
  Values masters, rounded, last_masters, last_rounded, scores;
  int64_t elements;
  float threshold;
  kernels::Oscillation::Phase phase;
};

__global__ void oscillation_kernel(Oscillation task, const StepState* state) {
  using Phase = kernels::Oscillation::Phase;
  const auto [first, count] = flat_place(task.elements);
  if (count == 0 || state->skipped != 0) return;
  const Pack masters = task.masters.load(first, count), last_masters = task.last_masters.load(first, count);
  const Pack rounded = task.rounded.load(first, count), last_rounded = task.last_rounded.load(first, count);
  Pack scores = task.scores.load(first, count);
  unrolled([&](int i) {
    const float added =
        kernels::oscillation_of(masters[i] - last_masters[i], rounded[i] - last_rounded[i], task.threshold);
    scores[i] = task.phase == Phase::start ? 0 : scores[i] + added;
  });
  task.scores.store(first, count, scores);
  task.last_masters.store(first, count, masters);
  task.last_rounded.store(first, count, rounded);
  if (task.phase == Phase::reset)
    task.masters.store(first, count, pack_of([&](int i) { return scores[i] > 0 ? rounded[i] : masters[i]; }));
}

class Optimizer final : public kernels::OptimizerKernels {
 public:
  void decide_step(const Tensor& state, const kernels::StepEvidence& evidence,
                   const kernels::StepRule& rule) const override {
    launch(decide_kernel, {1, 1}, state.data<StepState>(), evidence.loss_and_count.data<float>(),
           evidence.gradient_squares.data<float>(), evidence.non_finite.data<int32_t>(), rule);
  }

  void adam_corrections(const Tensor& state, double beta1, double beta2, const Tensor& out) const override {
    launch(corrections_kernel, {1, 1}, state.data<StepState>(), beta1, beta2, out.data<AdamCorrections>());
  }

  void adamw(const AdamWBuffers& buffers, const kernels::AdamWSettings& settings, const Tensor& corrections,
             const Tensor& state) const override {
    const auto narrow = [](double value) { return static_cast<float>(value); };
    const AdamW adam{buffers.masters,
                     buffers.gradients,
                     buffers.first_moments,
                     buffers.second_moments,
                     buffers.working,
                     buffers.decays.data<uint8_t>(),
                     buffers.masters.elements(),
                     narrow(1 - settings.beta1),
                     narrow(settings.beta2),
                     narrow(1 - settings.beta2),
                     narrow(settings.epsilon),
                     settings.weight_decay,
                     settings.lr_scale,
                     corrections.data<AdamCorrections>()};
    launch(adamw_kernel, flat_grid(adam.elements), adam, state.data<StepState>());
  }

  void pull_toward(const Tensor& masters, const Tensor& targets, const Tensor& state) const override {
    launch(pull_kernel, flat_grid(masters.elements()), masters, targets, masters.elements(),
           state.data<StepState>());
  }

  void nesterov(const Tensor& gradients, const Tensor& momenta, float beta, const Tensor& ahead,
                const Tensor& state) const override {
    launch(nesterov_kernel, flat_grid(ahead.elements()), gradients, momenta, beta, ahead, ahead.elements(),
           state.data<StepState>());
  }

  void matrix_polynomial(const Tensor& matrix, const Tensor& squared, const kernels::Polynomial& coefficients,
                         const Tensor& out) const override {
    const MatrixGrid grid(out.rows(), out.columns());
    launch(polynomial_kernel, grid, grid, matrix, squared, coefficients, out);
  }

  void descend(const kernels::Descent& descent, const Tensor& state) const override {
    const int64_t elements = descent.masters.elements();
    launch(descend_kernel, flat_grid(elements), descent.masters, descent.direction, descent.working, elements,
           descent.weight_decay, descent.lr_scale, state.data<StepState>());
  }

  void track_oscillation(const kernels::Oscillation& oscillation, const Tensor& state) const override {
    const auto& [masters, rounded, last_masters, last_rounded, scores, threshold, phase] = oscillation;
    launch(oscillation_kernel, flat_grid(masters.elements()),
           Oscillation{masters, rounded, last_masters, last_rounded, scores, masters.elements(), threshold,
                       phase},
           state.data<StepState>());
  }
};

}  // namespace
}  // namespace mantissa::cuda

MANTISSA_IMPLEMENT_ON_CUDA(OptimizerKernels, Optimizer)
