#include "autograd/forward_context.h"
#include "autograd/linear_op.h"
#include "autograd/ops.h"
#include "autograd/precision_plan.h"
#include "kernels/backend.h"
#include "kernels/layout.h"
#include "kernels/norm.h"

namespace mantissa {
namespace {

kernels::NormWeights weights_of(const NormSpec& spec) {
  require(spec.gain != nullptr, "norm: there is no gain");
  const Tensor gain = spec.gain->value();
  return {spec.zero_centered_gain ? (Var(gain) + 1).value() : gain,
          spec.bias != nullptr ? spec.bias->value() : Tensor(), spec.centered, spec.epsilon};
}

struct NormBackward {
  std::vector<Tensor> operator()(std::span<const Tensor> arrived) const {
    if (!arrived[1].defined()) return {arrived[0], arrived[0]};
    kernels::NormGradients gradients{.normed = arrived[1],
                                     .bypass = arrived[0],
                                     .input = kernels::empty_like(input),
                                     .gain = spec.gain->gradient(),
                                     .bias = spec.bias != nullptr ? spec.bias->gradient() : Tensor()};
    LinearResult* earlier = LinearResult::behind_input(1);
    if (const auto request = earlier != nullptr ? earlier->request() : std::nullopt) {
      earlier->gradient =
          kernels::norm_backward(input, statistics, weights_of(spec), gradients, branch_dtype, *request);
      return {gradients.input, Tensor()};
    }
    if (branch_dtype != input.dtype()) gradients.branch = kernels::empty_like(input, branch_dtype);
    kernels::norm_backward(input, statistics, weights_of(spec), gradients);
    return {gradients.input, gradients.branch.defined() ? gradients.branch : gradients.input};
  }

  NormSpec spec;
  Tensor input, statistics;
  DType branch_dtype;
};

// The queries' or the keys' columns of `qkv`, with what their norm saves for backward.
struct HeadNorm {
  // Those columns of `all`, with a row for each head of each token.
  Tensor heads_of(const Tensor& all) const {
    const Tensor own = Tensor::empty({all.rows(), columns}, all.dtype(), all.device());
    kernels::copy_along(1, columns, all.matrix(), first, own, 0);
    const int64_t size = spec.gain->shape()[0];
    return own.reshape({own.elements() / size, size});
  }

  void put(const Tensor& heads, const Tensor& all) const {
    kernels::copy_along(1, columns, heads.reshape({all.rows(), columns}), 0, all.matrix(), first);
  }

  Tensor backward(const Tensor& gradient, const Communicator* ranks) const {
    const Tensor total = spec.gain->gradient();
    const bool is_partial = total.defined() && ranks != nullptr;
    const kernels::NormGradients gradients{
        .normed = heads_of(gradient),
        .input = kernels::empty_like(input),
        .gain = is_partial ? Tensor::zeros(total.shape(), DType::fp32, total.device()) : total};
    kernels::norm_backward(input, statistics, weights_of(spec), gradients);
    if (is_partial) {
      ranks->all_reduce_sum(gradients.gain);
      kernels::binary(kernels::Binary::add, total, gradients.gain, total);
    }
    return gradients.input;
  }

  NormSpec spec;
  int64_t first, columns;
  Tensor input{}, statistics{};
};

Normed recorded(const Var& x, const Var& branch, const NormSpec& spec, const kernels::NormOutputs& out) {
  const DType branch_dtype = branch.needs_gradient() ? branch.dtype() : out.input.dtype();
  current_context().hooks.show_activation(*spec.gain, out.input);
  const std::vector<Var> results =
      record_many({"norm", spec.gain, spec.bias}, {out.input, out.normed}, {x, branch},
                  NormBackward{spec, out.input, out.statistics, branch_dtype});
  return {results[0], results[1]};
}

}  // namespace

Normed add_and_norm(const Var& x, const Var& branch, const NormSpec& spec) {
  return recorded(x, branch, spec,
                  kernels::norm(x.value(), branch.value(), weights_of(spec), autocast_dtype(),
                                PrecisionPlan::residual_dtype()));
}

Var norm_heads(const Var& qkv, const Heads& heads, const NormSpec& queries, const NormSpec& keys,
               const Communicator* ranks) {
  std::array norms{HeadNorm{queries, 0, heads.query_columns()},
                   HeadNorm{keys, heads.query_columns(), heads.key_columns()}};
  const Tensor out = qkv.value().clone();
  for (HeadNorm& norm : norms) {
    const kernels::NormOutputs result =
        kernels::norm(norm.heads_of(out), {}, weights_of(norm.spec), out.dtype());
    norm.put(result.normed, out);
    norm.input = result.input;
    norm.statistics = result.statistics;
  }
  const auto backward = [norms, ranks](std::span<const Tensor> arrived) {
    const Tensor gradient = arrived[0].clone();
    for (const HeadNorm& norm : norms) norm.put(norm.backward(arrived[0], ranks), gradient);
    return std::vector{gradient};
  };
  return record_many({"norm", queries.gain, keys.gain}, {out}, {qkv}, backward)[0];
}

NormedInput add_and_norm_for(Parameter& weight, const Var& x, const Var& branch, const NormSpec& spec) {
  const auto request = PrecisionPlan::layer_for(weight)->input_request(x.shape(), saves_for_backward());
  if (!request || x.value().rows() == 0) {
    const Normed normed = add_and_norm(x, branch, spec);
    return {normed.stream, normed.normed};
  }
  const auto [input, statistics, operands] =
      kernels::norm(x.value(), branch.value(), weights_of(spec), autocast_dtype(),
                    PrecisionPlan::residual_dtype(), *request);
  // The fused kernel may never store the normalised values, so the stream, which has their shape, stands in
  // for them on the tape.
  const Normed normed = recorded(x, branch, spec, {input, input, statistics});
  if (const auto& slot = GradientSlot::of(normed.normed)) slot->dtype = autocast_dtype();
  NormedInput result{normed.stream, normed.normed};
  result.normed.operand = operands;
  return result;
}

}  // namespace mantissa
