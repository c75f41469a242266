#include "nn/layers.h"
#include "autograd/ops.h"
#include "autograd/parameter_storage.h"
#include "kernels/elementwise.h"
#include "kernels/gemm.h"

#include <cmath>

namespace mantissa {
namespace {

LinearOptions thin(float deviation, const std::optional<Split>& split, Split::Along side) {
  return {false, deviation, Parameter::Coverage::fallback,
          split && split->along == side ? split : std::nullopt};
}

}  // namespace

Linear::Linear(Module* parent, std::string_view name, int64_t inputs, int64_t outputs,
               const LinearOptions& options)
    : Module(parent, name),
      weight(this, "weight", {outputs, inputs},
             normal(options.deviation.value_or(1 / std::sqrt(static_cast<float>(inputs)))), options.coverage,
             options.split) {
  if (!options.bias) return;
  const bool outputs_are_split = options.split && options.split->along == Split::Along::outputs;
  bias.emplace(this, "bias", Shape{outputs}, constant(0), Parameter::Coverage::fallback,
               outputs_are_split ? options.split : std::nullopt);
}

Linear::~Linear() = default;

Var Linear::operator()(const Var& x) {
  const Var y = linear(x, weight, bias ? &*bias : nullptr);
  return adapter ? y + (*adapter)(x) : y;
}

// If the layer is split, the adapter matrix that touches the split features is split the same way. `down`
// starts with the standard deviation of PEFT's uniform initialisation.
Adapter::Pair::Pair(Adapter* parent, const std::string& name, int64_t inputs, int64_t rank, int64_t outputs,
                    const std::optional<Split>& split)
    : down(parent, "down" + name, inputs, rank,
           thin(1 / std::sqrt(3 * static_cast<float>(inputs)), split, Split::Along::inputs)),
      up(parent, "up" + name, rank, outputs, thin(0, split, Split::Along::outputs)) {}

Adapter::Adapter(Linear& layer, const AdapterOptions& options) : Module(&layer, "lora"), options(options) {
  const Shape& shape = layer.weight.shape();
  const std::optional<Split>& split = layer.weight.split();
  if (!options.per_section || !split || split->along == Split::Along::inputs) {
    pairs.emplace_back(this, "", shape[1], options.rank, shape[0], split);
  } else {
    for (const int64_t rows : split->sections)
      pairs.emplace_back(this, std::to_string(pairs.size()), shape[1], options.rank, rows,
                         Split{.heads = split->heads});
  }
  if (!layer.weight.is_in_expert()) return;
  for (Parameter* parameter : parameters())
    ParameterStorage::set_expert_role(*parameter, layer.weight.expert_role());
}

Var Adapter::operator()(const Var& x) {
  std::vector<Var> parts;
  parts.reserve(pairs.size());
  for (Pair& pair : pairs) parts.push_back(pair.up(pair.down(x) * static_cast<float>(options.scale)));
  return parts.size() == 1 ? parts[0] : concatenate(parts, -1);
}

void Adapter::add_to(const Tensor& weight) const {
  for (int64_t first = 0; const Pair& pair : pairs) {
    const Tensor down = pair.down.weight.gathered().clone();
    const Tensor up = pair.up.weight.gathered();
    kernels::binary(kernels::Binary::multiply, down,
                    Tensor::scalar(static_cast<float>(options.scale), down.device()), down);
    kernels::gemm(QuantizedTensor::plain(up), QuantizedTensor::plain(down), weight.slice(first, up.rows()),
                  {.accumulate = true});
    first += up.rows();
  }
}

Embedding::Embedding(Module* parent, std::string_view name, int64_t entries, int64_t width,
                     const EmbeddingOptions& options)
    : Module(parent, name),
      weight(this, "weight", {entries, width}, normal(options.deviation), Parameter::Coverage::fallback,
             options.is_vocabulary ? std::optional(Split{.of_vocabulary = true}) : std::nullopt),
      padding_(options.padding) {}

Norm::Norm(Module* parent, std::string_view name, int64_t width, const NormOptions& options)
    : Module(parent, name),
      weight(this, "weight", {width}, constant(options.zero_centered_gain ? 0 : 1)),
      options_(options) {
  if (options.kind == NormOptions::Kind::layer) bias.emplace(this, "bias", Shape{width}, constant(0));
}

NormSpec Norm::spec() {
  return {&weight, bias ? &*bias : nullptr, options_.kind == NormOptions::Kind::layer, options_.epsilon,
          options_.zero_centered_gain};
}

}  // namespace mantissa
