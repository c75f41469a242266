#include "kernels/optimizer.h"

#include "kernels/backend.h"

namespace mantissa::kernels {
namespace {

template <class... Tensors>
Launch<OptimizerKernels> launch_on(const char* name, const Tensor& state, const Tensors&... tensors) {
  require(state.defined() && state.bytes() == sizeof(StepState), "optimiser: the step's state is missing");
  return launch<OptimizerKernels>(name, state, tensors...);
}

}  // namespace

void decide_step(const Tensor& state, const StepEvidence& evidence, const StepRule& rule) {
  require_tensor("optimiser", evidence.loss_and_count, DType::fp32, 2);
  require_tensor("optimiser", evidence.gradient_squares, DType::fp32, 1);
  require_tensor("optimiser", evidence.non_finite, DType::int32, 1);
  launch_on("decide step", state, evidence.loss_and_count, evidence.gradient_squares, evidence.non_finite)
      ->decide_step(state, evidence, rule);
}

void adam_corrections(const Tensor& state, double beta1, double beta2, const Tensor& out) {
  require_tensor("adamw", out, DType::fp32, 2);
  launch_on("adamw", state, out)->adam_corrections(state, beta1, beta2, out);
}

void adamw(const AdamWBuffers& buffers, const AdamWSettings& settings, const Tensor& corrections,
           const Tensor& state) {
  require_tensor("adamw", corrections, DType::fp32, 2);
  const int64_t elements = buffers.decays.elements() * AdamWBuffers::kGranule;
  require_tensor("adamw", buffers.decays, DType::u8, buffers.decays.elements());
  for (const Tensor* buffer :
       {&buffers.masters, &buffers.gradients, &buffers.first_moments, &buffers.second_moments}) {
    require_tensor("adamw", *buffer, DType::fp32, elements);
  }
  if (buffers.working.defined()) require_floating("adamw", buffers.working, buffers.masters.shape());
  launch_on("adamw", state, buffers.masters, buffers.gradients, buffers.first_moments, buffers.second_moments,
            buffers.working, buffers.decays, corrections)
      ->adamw(buffers, settings, corrections, state);
}

void pull_toward(const Tensor& masters, const Tensor& targets, const Tensor& state) {
  require_tensor("pull", masters, DType::fp32, masters.elements());
  require_floating("pull", targets, masters.shape());
  launch_on("pull", state, masters, targets)->pull_toward(masters, targets, state);
}

void nesterov(const Tensor& gradients, const Tensor& momenta, float beta, const Tensor& ahead,
              const Tensor& state) {
  for (const Tensor* buffer : {&gradients, &momenta, &ahead})
    require_tensor("momentum", *buffer, DType::fp32, gradients.elements());
  launch_on("momentum", state, gradients, momenta, ahead)->nesterov(gradients, momenta, beta, ahead, state);
}

Tensor matrix_polynomial(const Tensor& matrix, const Tensor& squared, const Polynomial& coefficients) {
  require_floating("matrix polynomial", matrix, {matrix.rows(), matrix.rows()});
  require_floating("matrix polynomial", squared, matrix.shape());
  Tensor out = empty_like(matrix);
  launch<OptimizerKernels>("matrix polynomial", matrix, squared, out)
      ->matrix_polynomial(matrix, squared, coefficients, out);
  return out;
}

void descend(const Descent& descent, const Tensor& state) {
  for (const Tensor* buffer : {&descent.masters, &descent.direction})
    require_tensor("descend", *buffer, DType::fp32, descent.masters.elements());
  if (descent.working.defined()) require_floating("descend", descent.working, descent.masters.shape());
  launch_on("descend", state, descent.masters, descent.direction, descent.working)->descend(descent, state);
}

void track_oscillation(const Oscillation& oscillation, const Tensor& state) {
  const auto& [masters, rounded, last_masters, last_rounded, scores, threshold, phase] = oscillation;
  for (const Tensor* buffer : {&masters, &rounded, &last_masters, &last_rounded, &scores})
    require_tensor("oscillation", *buffer, DType::fp32, masters.elements());
  launch_on("oscillation", state, masters, rounded, last_masters, last_rounded, scores)
      ->track_oscillation(oscillation, state);
}

}  // namespace mantissa::kernels
