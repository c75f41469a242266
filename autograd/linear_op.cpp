#include "autograd/linear_op.h"

#include <utility>

#include "autograd/forward_context.h"
#include "autograd/ops.h"
#include "autograd/parameter_storage.h"
#include "autograd/precision_plan.h"
#include "kernels/backend.h"
#include "kernels/reduce.h"

namespace mantissa {
namespace {

bool has_epilogues() {
  const Precision* precision = PrecisionPlan::precision_in_force();
  return precision != nullptr && precision->gemm_epilogues;
}

struct LinearBackward {
  std::vector<Tensor> operator()(std::span<const Tensor> arrived) const {
    LinearResult& own = *running_node().results[0]->linear;
    const kernels::ColumnwiseOperand saved = fetch_input ? own.layer->saved_for(fetch_input()) : kept;
    const Tensor at_operand = own.wants_input_gradient ? Tensor::empty(shape, dtype, device) : Tensor();
    if (!input.x.defined() || !at_operand.defined()) {
      own.layer->backward(own.incoming(arrived[0]), saved, at_operand);
      return {at_operand};
    }
    LinearResult* earlier = LinearResult::behind_input(0);
    const auto request = earlier != nullptr ? earlier->request() : std::nullopt;
    const kernels::GeluEpilogue slope{input.x, true, request ? request->column_sums : Tensor()};
    own.layer->backward(own.incoming(arrived[0]), saved, at_operand, {}, in_epilogue ? &slope : nullptr);
    const kernels::Activated at_input =
        in_epilogue ? kernels::Activated{at_operand} : input.backward(at_operand);
    if (!request) return {at_input.value()};
    earlier->gradient = (in_epilogue ? request->without_sums() : *request).from(at_input);
    return {Tensor()};
  }

  kernels::ColumnwiseOperand kept;
  std::function<Tensor()> fetch_input;  // if set, nothing is `kept`
  kernels::Activated input;  // the activation's input, kept for its derivative; undefined if there is none
  bool in_epilogue;
  Shape shape;  // of the operand
  DType dtype;
  Device device;
};

Var values_of(const LinearInput& x) { return x.activation.is_none() ? x.var : activate(x.var, x.activation); }

// This rank's product. If `gelu` is not null, the GEMM's epilogue also writes the GELU of the result there.
// With `fetch_input`, backward gets the input from that function, and so forward saves none.
Var multiply_here(const LinearInput& x, const LinearLayer& parameters, Tensor* gelu,
                  std::function<Tensor()> fetch_input = {}) {
  Parameter& weight = parameters.weight;
  const ParameterStorage& storage = ParameterStorage::of(weight);
  // Only the first of a split layer's ranks adds its bias. If the ranks later sum their gradients of it, only
  // that one may have any.
  const bool skips_bias = storage.split_over() != nullptr && weight.split()->along == Split::Along::inputs &&
                          storage.split_over()->rank() > 0 &&
                          (weight.is_in_expert() || storage.pass_ranks().sequence != nullptr);
  Parameter* bias = skips_bias ? nullptr : parameters.bias;
  const Op op{"linear", &weight, parameters.bias};
  const kernels::Activated input{x.var.value(), x.activation};
  const Shape shape = input.shape();
  const Shape& matrix = weight.local_shape();
  require(x.var.defined() && matrix.rank() == 2 && shape.rank() >= 1 && shape[-1] == matrix[1],
          "linear: {} of shape {}{} cannot take an input of shape {}", weight.name(), matrix,
          matrix == weight.shape() ? "" : " on this rank", shape);
  const std::shared_ptr<QuantizedLinear> layer = PrecisionPlan::layer_for(weight);
  const Tensor out = Tensor::empty(shape.with(-1, matrix[0]), autocast_dtype(), input.x.device());
  if (gelu != nullptr) *gelu = kernels::empty_like(out);
  if (out.rows() == 0 && storage.pass_ranks().in_lockstep) {
    // The other ranks need this one in the weight's collectives. A row of zeros adds nothing to any gradient.
    const Var rows = concatenate(
        {reshape(values_of(x), {0, matrix[1]}), Tensor::zeros({1, matrix[1]}, x.var.dtype(), out.device())},
        0);
    return reshape(slice(multiply_here(rows, parameters, nullptr), 0, 0, 0), out.shape());
  }
  // An expert that no token chose has no rows. Its parameters still count as used, with a gradient of zero.
  if (out.rows() == 0) {
    const auto no_gradient = [](std::span<const Tensor> /*arrived*/) { return std::vector{Tensor()}; };
    return record_many(op, {out}, {x.var}, no_gradient)[0];
  }
  const bool wanted = x.var.needs_gradient();
  if (weight.is_frozen()) fetch_input = {};
  LinearBackward backward{layer->forward(x.operand, bias, out, saves_for_backward() && !fetch_input,
                                         gelu != nullptr ? *gelu : Tensor()),
                          fetch_input,
                          x.activation.is_none() ? kernels::Activated() : input,
                          x.in_epilogue,
                          shape,
                          wanted ? GradientSlot::of(x.var)->dtype : out.dtype(),
                          out.device()};
  current_context().hooks.show_activation(weight, out);
  Var result = record_many(op, {out}, {x.var}, std::move(backward))[0];
  if (const auto& slot = GradientSlot::of(result))
    slot->linear =
        std::make_shared<LinearResult>(LinearResult{layer, bias, out.shape(), wanted, has_epilogues()});
  return result;
}

// The linear op. Under sequence parallelism, a layer that is split along its outputs gathers its input's
// tokens, and one that is split along its inputs scatters those of its result.
Var multiply(const LinearInput& x, const LinearLayer& layer, Tensor* gelu) {
  const TokenShare share = current_context().tokens;
  if (share.sequence == nullptr || ParameterStorage::of(layer.weight).split_over() == nullptr)
    return multiply_here(x, layer, gelu);
  if (layer.weight.split()->along == Split::Along::inputs) {
    require(gelu == nullptr, "{} is split along its inputs, so no activation can be fused with it",
            layer.weight.name());
    return scatter_tokens(multiply_here(x, layer, nullptr), share);
  }
  const Var own = values_of(x);
  // Gathering again in backward keeps only this rank's tokens until then.
  return multiply_here(gather_tokens(own, share), layer, gelu,
                       [share, rows = own.value()] { return share.gathered(rows); });
}

}  // namespace

Var linear(const Var& x, Parameter& weight, Parameter* bias) { return multiply(x, {weight, bias}, nullptr); }

Var linear(const LinearInput& x, const LinearLayer& layer) { return multiply(x, layer, nullptr); }

LinearInput activated_linear(const LinearInput& x, const LinearLayer& layer,
                             const kernels::Activation& activation) {
  const bool in_epilogue = has_epilogues() && !activation.gated &&
                           activation.op == kernels::Unary::gelu_tanh && !layer.weight.is_packed();
  Tensor gelu;
  LinearInput next = multiply(x, layer, in_epilogue ? &gelu : nullptr);
  next.operand = in_epilogue ? kernels::Activated{gelu} : kernels::Activated{next.var.value(), activation};
  next.activation = activation;
  next.in_epilogue = in_epilogue;
  return next;
}

LinearResult* LinearResult::behind_input(size_t input) {
  const auto& slot = running_node().inputs[input];
  return slot != nullptr && slot->readers == 1 ? slot->linear.get() : nullptr;
}

std::optional<kernels::OperandRequest> LinearResult::request() const {
  auto request = layer->gradient_request(shape, wants_input_gradient);
  if (request && bias != nullptr) request->column_sums = bias->gradient();
  return request;
}

Incoming LinearResult::incoming(const Tensor& arrived) {
  if (auto handed_over = std::exchange(gradient, {})) return *handed_over;
  const bool has_bias = bias != nullptr && !bias->is_frozen();
  if (const auto wanted = request()) {
    if (!has_bias || !has_epilogues || !layer->sums_columns(arrived.dtype())) return wanted->from({arrived});
    Incoming rounded = wanted->without_sums().from({arrived});
    rounded.column_sums = wanted->column_sums;
    return rounded;
  }
  if (has_bias) kernels::add_rows_to(arrived, bias->gradient());
  return arrived;
}

Var activate(const Var& x, const kernels::Activation& activation) {
  const kernels::Activated input{x.value(), activation};
  return record(activation.gated && !activation.is_geglu() ? "swiglu" : "activation", input.value(), {x},
                [input](const Tensor& gradient) { return std::vector{input.backward(gradient).value()}; });
}

}  // namespace mantissa
