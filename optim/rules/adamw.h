#pragma once

#include "autograd/ops.h"
#include "kernels/optimizer.h"
#include "optim/update_rule.h"

namespace mantissa {

// AdamW as in PyTorch.
class AdamWRule final : public UpdateRule {
 public:
  AdamWRule(const OptimizerOptions& options, Device device)
      : beta1_(options.beta1),
        beta2_(options.beta2),
        epsilon_(options.epsilon),
        corrections_(Tensor::empty({2}, DType::fp32, device)) {}

  std::vector<State> state() const override {
    return {{"first_moment", FlatArray::Form::moment}, {"second_moment", FlatArray::Form::square}};
  }

  void begin_step(const Tensor& step_state) override {
    kernels::adam_corrections(step_state, beta1_, beta2_, corrections_);
  }

  void update(const ParameterSlice& slice, const Tensor& step_state) override {
    kernels::adamw(
        {slice.masters, slice.gradients, slice.state[0], slice.state[1], slice.working, slice.decays},
        {beta1_, beta2_, epsilon_, slice.weight_decay, slice.lr_scale}, corrections_, step_state);
  }

  Tensor last_direction(const std::vector<Tensor>& state) const override {
    return (state[0] / (sqrt(state[1]) + static_cast<float>(epsilon_))).value();
  }

 private:
  double beta1_, beta2_, epsilon_;
  Tensor corrections_;
};

}  // namespace mantissa
