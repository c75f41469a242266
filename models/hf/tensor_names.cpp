#include "models/hf/tensor_names.h"

#include <map>

#include "core/check.h"
#include "models/families/mixtures.h"
#include "models/family.h"

namespace mantissa {

std::vector<StoredParameter> stored_parameters(LanguageModel& model) {
  const Family& family = family_of(model.config().arch);
  std::map<const Parameter*, Linear*> linears;
  for (DecoderLayer* layer : model.layers()) {
    for (const Projection& projection : layer->projections())
      linears[&projection.layer->weight] = projection.layer;
  }
  if (Linear* head = model.own_head()) linears[&head->weight] = head;
  std::vector<StoredParameter> parameters;
  for (const NamedParameter& named : named_parameters(model)) {
    Linear* layer = linears[named.parameter];
    StoredParameter& stored = parameters.emplace_back(
        StoredParameter{named.parameter,
                        {},
                        family.stores_transposed && layer != nullptr && named.block >= 0,
                        layer,
                        named.block});
    const std::string prefix = named.block < 0 ? "" : fmt::format("{}{}.", family.block_prefix, named.block);
    std::vector<std::string> modules(named.names->hugging_face.begin(), named.names->hugging_face.end());
    if (named.parameter->expert_role()) {
      modules = mixture_modules(model.config(), named);
      stored.stacked = prefix + stacked_name(named);
    }
    for (size_t part = 0; const int64_t rows : named.rows_of_parts(modules.size())) {
      const Shape shape = named.parameter->shape().with(0, rows);
      stored.parts.push_back(
          {fmt::format("{}{}.{}", prefix, modules[part++], named.is_bias ? "bias" : "weight"),
           stored.transposed ? Shape{shape[1], shape[0]} : shape});
    }
  }
  return parameters;
}

std::vector<StoredModule> modules_of(const StoredParameter& stored) {
  std::vector<StoredModule> modules;
  modules.reserve(stored.parts.size());
  for (const StoredPart& part : stored.parts)
    modules.push_back({part.module(), part.shape[stored.transposed ? 1 : 0]});
  return modules;
}

Tensor merged_value(const StoredParameter& stored) {
  if (stored.layer == nullptr || !stored.layer->adapter) return stored.parameter->gathered();
  Tensor value = stored.parameter->gathered().clone();
  stored.layer->adapter->add_to(value);
  return value;
}

std::string without_prefixes(std::string name) {
  for (const std::string_view prefix : {"base_model.model.", "module.", "_orig_mod.", "module.",
                                        "transformer.", "model.", "language_model.", "model."}) {
    if (name.starts_with(prefix)) name.erase(0, prefix.size());
  }
  return name;
}

bool is_unused_tensor(const std::string& name) {
  const auto has = [&](const char* part) { return name.find(part) != std::string::npos; };
  return name.ends_with(".attn.bias") || name.ends_with(".attn.masked_bias") ||
         name.ends_with("rotary_emb.inv_freq") || has("vision_tower.") || has("multi_modal_projector.");
}

}  // namespace mantissa
