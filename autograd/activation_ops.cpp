#include "autograd/forward_context.h"
#include "autograd/node.h"
#include "autograd/ops.h"
#include "autograd/precision_plan.h"
#include "core/check.h"
#include "kernels/backend.h"
#include "kernels/elementwise.h"
#include "kernels/quantize.h"
#include "kernels/random.h"
#include "kernels/softmax.h"

namespace mantissa {
namespace {

using kernels::Unary;

Var unary(std::string_view name, Unary op, const Var& x) {
  return record(name, kernels::unary(op, x.value()), {x}, [op, input = x.value()](const Tensor& gradient) {
    return std::vector{kernels::unary_backward(op, input, gradient)};
  });
}

std::vector<Tensor> straight_through(const Tensor& gradient) { return {gradient}; }

// Dropout on the rows of the residual stream that this rank holds, each with the draws that it has in the
// whole micro-batch.
Tensor drop_own_tokens(const Tensor& x, float rate, Noise noise, const TokenShare& share) {
  Tensor out = kernels::empty_like(x);
  const int64_t first = noise.first;
  for (const TokenShare::Run& run : share.runs()) {
    noise.first = first + (run.sequence * share.length + run.first_position) * x.columns();
    out.matrix()
        .slice(run.first_row, run.count)
        .copy_from(kernels::dropout(x.matrix().slice(run.first_row, run.count), rate, noise));
  }
  return out;
}

}  // namespace

Var abs(const Var& x) { return unary("abs", Unary::abs, x); }
Var exp(const Var& x) { return unary("exp", Unary::exp, x); }
Var log(const Var& x) { return unary("log", Unary::log, x); }
Var sqrt(const Var& x) { return unary("sqrt", Unary::sqrt, x); }
Var tanh(const Var& x) { return unary("tanh", Unary::tanh, x); }
Var sigmoid(const Var& x) { return unary("sigmoid", Unary::sigmoid, x); }
Var relu(const Var& x) { return unary("relu", Unary::relu, x); }
Var silu(const Var& x) { return unary("silu", Unary::silu, x); }
Var gelu(const Var& x) { return unary("gelu", Unary::gelu_erf, x); }
Var gelu_tanh(const Var& x) { return unary("gelu_tanh", Unary::gelu_tanh, x); }

Var softmax(const Var& x) {
  const Tensor probabilities = kernels::softmax(x.value());
  return record("softmax", probabilities, {x}, [probabilities](const Tensor& gradient) {
    return std::vector{kernels::softmax_backward(probabilities, gradient)};
  });
}

Var dropout(const Var& x, float rate) {
  require(rate >= 0 && rate < 1, "dropout: the rate must be from 0 to below 1, not {}", rate);
  if (rate == 0 || !is_training()) return x;
  ForwardContext& context = current_context();
  const std::string name = fmt::format("dropout/{}", context.random.noisy_ops++);
  const TokenShare share = context.tokens;
  const bool is_stream = share.is_split() && x.value().rows() == share.rows().count;
  Noise noise = context.random.noise_for(x.shape(), name);
  if (is_stream) noise.first = context.random.first_sample * share.length * x.value().columns();
  const auto drop = [=](const Tensor& values) {
    return is_stream ? drop_own_tokens(values, rate, noise, share) : kernels::dropout(values, rate, noise);
  };
  return record("dropout", drop(x.value()), {x},
                [drop](const Tensor& gradient) { return std::vector{drop(gradient)}; });
}

Var to(const Var& x, DType dtype) {
  return x.dtype() == dtype ? x : record("to", kernels::converted(x.value(), dtype), {x}, straight_through);
}

Var fake_quantize(const Var& x, const QuantSpec& format) {
  PrecisionPlan* plan = current_context().precision.plan;
  const QuantizedTensor codes = kernels::quantize(
      x.value(), format, {.non_finite = plan != nullptr ? plan->scales().non_finite() : Tensor()});
  return record("fake_quantize", kernels::dequantize(codes, x.dtype()).reshape(x.shape()), {x},
                straight_through);
}

}  // namespace mantissa
