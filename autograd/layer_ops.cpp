#include "autograd/layer_ops.h"

#include "autograd/activated_linear.h"
#include "autograd/node.h"
#include "autograd/precision_plan.h"
#include "kernels/attention.h"
#include "kernels/backend.h"
#include "kernels/elementwise.h"
#include "kernels/embedding.h"
#include "kernels/norm.h"
#include "kernels/reduce.h"

namespace mantissa {
namespace {

Tensor value_of(const Parameter* parameter) { return parameter == nullptr ? Tensor() : parameter->value(); }
Tensor gradient_of(Parameter* parameter) { return parameter == nullptr ? Tensor() : parameter->gradient(); }

kernels::NormWeights weights_of(const NormSpec& spec) {
  return {spec.gain->value(), value_of(spec.bias), spec.centered, spec.epsilon};
}

}  // namespace

Var linear(const Var& x, Parameter& weight, Parameter* bias) { return activated_linear(x, {}, weight, bias); }

Var activated_linear(const Var& x, const kernels::Activation& activation, Parameter& weight,
                     Parameter* bias) {
  kernels::Activated input{x.value(), activation};
  const Shape shape = input.shape();
  const Shape& matrix = weight.local_shape();
  require(x.defined() && matrix.rank() == 2 && shape.rank() >= 1 && shape[-1] == matrix[1],
          "linear: {} of shape {}{} cannot take an input of shape {}", weight.name(), matrix,
          matrix == weight.shape() ? "" : " on this rank", shape);
  const std::shared_ptr<LayerPlan> layer = PrecisionPlan::layer_for(weight);
  const Tensor out = Tensor::empty(shape.with(-1, matrix[0]), autocast_dtype(), x.value().device());
  const kernels::SummedOverRows saved = layer->forward(input, value_of(bias), out, saves_for_backward());
  if (!activation.op && !activation.gated) input.x = {};  // only an activation's gradient reads it
  const auto backward = [layer, bias, saved, input, shape, dtype = x.dtype(),
                         wanted = x.needs_gradient()](std::span<const Tensor> arrived) {
    const Tensor& gradient = arrived[0];
    const Tensor at_input = wanted ? Tensor::empty(shape, dtype, gradient.device()) : Tensor();
    if (bias != nullptr && !bias->is_frozen()) kernels::add_rows_to(gradient, bias->gradient());
    layer->backward(gradient, saved, at_input);
    return std::vector{wanted ? input.backward(at_input) : Tensor()};
  };
  return record_many({"linear", &weight, bias}, {out}, {x}, backward)[0];
}

Var embedding(const Tensor& ids, Parameter& table, std::optional<int64_t> padding) {
  const auto backward = [ids, &table, padding](std::span<const Tensor> arrived) {
    const Tensor untouched = padding ? table.gradient().slice(*padding, 1).clone() : Tensor();
    kernels::embed_backward(arrived[0], ids, table.gradient());
    if (padding) table.gradient().slice(*padding, 1).copy_from(untouched);
    return std::vector<Tensor>();
  };
  return record_many({"embedding", &table}, {kernels::embed(table.value_as(autocast_dtype()), ids)}, {},
                     backward)[0];
}

Normed add_and_norm(const Var& x, const Var& branch, const NormSpec& spec) {
  require(spec.gain != nullptr, "norm: there is no gain");
  const kernels::NormOutputs out =
      kernels::norm(x.value(), branch.value(), weights_of(spec), autocast_dtype());
  const DType branch_dtype = branch.needs_gradient() ? branch.dtype() : out.input.dtype();
  const auto backward = [spec, branch_dtype, input = out.input,
                         statistics = out.statistics](std::span<const Tensor> arrived) {
    if (!arrived[1].defined()) return std::vector{arrived[0], arrived[0]};
    const kernels::NormGradients gradients{
        .normed = arrived[1],
        .bypass = arrived[0],
        .input = kernels::empty_like(input),
        .branch = branch_dtype == input.dtype() ? Tensor() : kernels::empty_like(input, branch_dtype),
        .gain = spec.gain->gradient(),
        .bias = gradient_of(spec.bias)};
    kernels::norm_backward(input, statistics, weights_of(spec), gradients);
    return std::vector{gradients.input, gradients.branch.defined() ? gradients.branch : gradients.input};
  };
  const std::vector<Var> results =
      record_many({"norm", spec.gain, spec.bias}, {out.input, out.normed}, {x, branch}, backward);
  return {results[0], results[1]};
}

Var attention(const Var& qkv, const Heads& heads, bool causal) {
  const kernels::AttentionSpec spec{.heads = heads, .causal = causal};
  const kernels::AttentionOutputs out = kernels::attention(qkv.value(), spec);
  return record("attention", out.values, {qkv},
                [spec, input = qkv.value(), kept = kernels::kept_for_backward(out)](const Tensor& gradient) {
                  return std::vector{kernels::attention_backward(input, kept, gradient, spec)};
                });
}

Var rope(const Var& qkv, const Heads& heads, const Tensor& turns) {
  return record("rope", kernels::rotate(qkv.value(), heads, turns, false), {qkv},
                [heads, turns](const Tensor& gradient) {
                  return std::vector{kernels::rotate(gradient, heads, turns, true)};
                });
}

Var activate(const Var& x, const kernels::Activation& activation) {
  const kernels::Activated input{x.value(), activation};
  return record(activation.gated ? "swiglu" : "activation", input.value(), {x},
                [input](const Tensor& gradient) { return std::vector{input.backward(gradient)}; });
}

Var swiglu(const Var& gate_up) { return activate(gate_up, {.gated = true}); }

}  // namespace mantissa
