#include "python/native/layers.h"

#include "autograd/linear_op.h"
#include "autograd/parameter_storage.h"
#include "autograd/tape.h"
#include "core/check.h"
#include "kernels/elementwise.h"
#include "optim/grid_settling.h"
#include "optim/step_control.h"

namespace mantissa::python {
namespace {

class LentStorage final : public ParameterStorage {
 public:
  explicit LentStorage(Tensor values) : values_(std::move(values)) {}

  Tensor value(DType dtype) override { return kernels::converted(values_, dtype).flat(); }
  Tensor gathered() override { return kernels::converted(values_, DType::fp32); }
  void assign(const Initializer& /*values*/, const RandomStream& /*stream*/) override {
    fail("borrowed weights cannot be assigned");
  }
  bool is_gathered_per_use() const override { return true; }

  Tensor gradient() override {
    if (!gradient_.defined()) gradient_ = Tensor::zeros({values_.elements()}, DType::fp32, values_.device());
    return gradient_;
  }
  GradientTarget gradient_for_product(const Shape& shape) override {
    gradient_ = Tensor::empty({values_.elements()}, DType::fp32, values_.device());
    return {gradient_.reshape(shape), false};
  }

 private:
  Tensor values_, gradient_;
};

// Gives a parameter its values for one call.
class Loan : NonCopyable {
 public:
  Loan(Parameter& parameter, const Tensor& values, bool trains) : parameter_(parameter) {
    if (!values.defined()) return;
    require(values.elements() == parameter.shape().elements() && values.columns() == parameter.shape()[-1],
            "{} had the shape {} when the model was converted, and now has {}; convert it again",
            parameter.name(), parameter.shape(), values.shape());
    ParameterStorage::lend(parameter, std::make_shared<LentStorage>(values), !trains);
  }
  ~Loan() { ParameterStorage::release(parameter_); }

 private:
  Parameter& parameter_;
};

}  // namespace

Layers::Layer::Layer(ParameterOwner* owner, const LayerShape& shape)
    : weight(owner, shape.name + ".weight", {shape.outputs, shape.inputs}, constant(0),
             Parameter::Coverage::recipe),
      bias(owner, shape.name + ".bias", {shape.outputs}, constant(0)) {}

const std::vector<Parameter*>& Layers::declare(const std::vector<LayerShape>& shapes) {
  ParameterOwner* const owner = this;
  for (const LayerShape& shape : shapes) layers_.emplace_back(owner, shape);
  return parameters();
}

Layers::Layers(const Precision& precision, const std::vector<LayerShape>& shapes, Device device,
               uint64_t seed)
    : plan_(precision, declare(shapes), device), device_(device), seed_(seed) {}

void Layers::with_weight(const Call& call, const Tensor& weight, FunctionRef<void(Parameter&)> work) {
  Parameter& parameter = layers_.at(call.layer).weight;
  const Loan loan(parameter, weight, call.trains_weight);
  plan_.enter_step(call.step);
  const ContextScope scope({.random = {.seed = seed_, .step = call.draw, .first_sample = call.rank},
                            .precision = {.plan = &plan_,
                                          .records_amax = call.trains(),
                                          .use_current_scales = plan_.starts_delayed_scales()}});
  const Autocast autocast(plan_.precision().compute);
  work(parameter);
}

Layers::Forward Layers::forward(const Call& call, const Tensor& x, const Tensor& weight, const Tensor& bias) {
  Parameter& offsets = layers_.at(call.layer).bias;
  const Loan loan(offsets, bias, call.trains_bias);
  Forward out;
  with_weight(call, weight, [&](Parameter& parameter) {
    const Tensor non_finite = plan_.scales().non_finite();
    non_finite.zero();
    out.result = Tensor::empty({x.rows(), weight.rows()}, plan_.precision().compute, device_);
    const auto layer = PrecisionPlan::layer_for(parameter);
    out.input = layer->forward(x, bias.defined() ? &offsets : nullptr, out.result, call.trains_weight);
    layer->forget_weights();
    out.non_finite = non_finite.clone();
  });
  return out;
}

Layers::Backward Layers::backward(const Call& call, const Forward& forward, const Tensor& weight,
                                  const Tensor& gradient, DType input_dtype) {
  Parameter& offsets = layers_.at(call.layer).bias;
  // Backward reads no bias, so this only gives its gradient a shape and a device.
  const Loan loan(offsets, call.trains_bias ? Tensor::empty(offsets.shape(), DType::fp32, device_) : Tensor(),
                  true);
  Backward out;
  with_weight(call, weight, [&](Parameter& parameter) {
    const Precision& precision = plan_.precision();
    const Tensor non_finite = plan_.scales().non_finite();
    non_finite.copy_from(forward.non_finite);
    if (call.wants_input_gradient)
      out.input = Tensor::empty({gradient.rows(), weight.columns()}, input_dtype, device_);
    LinearResult result{PrecisionPlan::layer_for(parameter), call.trains_bias ? &offsets : nullptr,
                        gradient.shape(), call.wants_input_gradient, precision.gemm_epilogues};
    result.layer->backward(result.incoming(kernels::converted(gradient, precision.compute)), forward.input,
                           out.input);
    if (call.trains_weight) out.weight = parameter.gradient();
    if (call.trains_bias) out.bias = offsets.gradient();
    out.non_finite = non_finite.clone();
  });
  return out;
}

Tensor Layers::settled(const Call& call, const Tensor& weight, double lr, int64_t steps) {
  const Precision& precision = plan_.precision();
  const auto step =
      GridSettling::Step::of(precision, Schedule([lr](int64_t) { return lr; }, steps), call.step);
  Tensor masters;
  with_weight(call, weight, [&](Parameter& parameter) {
    if (step.kind() == 0 || !GridPull::suits(*plan_.recipe_of(parameter))) return;
    const QuantizedLinear& layer = plan_.layer_of(parameter);
    const Tensor grid = layer.forward_grid(parameter.value_as(layer.weight_dtype())).flat();
    masters = parameter.value().clone();
    StepControl control(device_, 0, {});
    control.begin_step({.pull_rate = step.pull_rate});
    auto& state = layers_[call.layer].oscillation;
    // A run that resumes inside a window has no scores, and waits for the next one.
    if (step.phase == kernels::Oscillation::Phase::start) {
      for (Tensor& array : state) array = Tensor::zeros(grid.shape(), DType::fp32, device_);
    }
    if (step.phase && state[0].defined()) {
      kernels::track_oscillation({masters.flat(), grid, state[0], state[1], state[2],
                                  static_cast<float>(precision.osci_reset.threshold), *step.phase},
                                 control.state());
    }
    if (step.pull_rate > 0) kernels::pull_toward(masters.flat(), grid, control.state());
  });
  return masters;
}

void Layers::commit_scales() { plan_.scales().commit(Tensor::from_floats({2}, {1, 1}).to(device_)); }

}  // namespace mantissa::python
