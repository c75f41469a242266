#include "nn/layers.h"

#include <cmath>

namespace mantissa {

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

Embedding::Embedding(Module* parent, std::string_view name, int64_t entries, int64_t width,
                     const EmbeddingOptions& options)
    : Module(parent, name),
      weight(this, "weight", {entries, width}, normal(options.deviation)),
      padding_(options.padding) {}

Norm::Norm(Module* parent, std::string_view name, int64_t width, const NormOptions& options)
    : Module(parent, name), weight(this, "weight", {width}, constant(1)), options_(options) {
  if (options.kind == NormOptions::Kind::layer) bias.emplace(this, "bias", Shape{width}, constant(0));
}

Normed Norm::after_adding(const Var& x, const Var& branch) {
  return add_and_norm(
      x, branch,
      {&weight, bias ? &*bias : nullptr, options_.kind == NormOptions::Kind::layer, options_.epsilon});
}

}  // namespace mantissa
