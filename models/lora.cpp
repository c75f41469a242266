#include "models/lora.h"

#include <cmath>

#include "autograd/precision_plan.h"
#include "core/check.h"
#include "models/family.h"
#include "models/hf/peft_adapter.h"

namespace mantissa {
namespace {

std::string tensor_name(const StoredPart& part, char side) {
  return fmt::format("base_model.model.{}.lora_{}.weight", part.module(), side);
}

// PEFT adapts each stored module separately, so a fused layer gets one pair of matrices per module.
void attach(const StoredParameter& stored, int64_t rank, double scale) {
  require(!stored.layer->adapter, "{} has an adapter already", stored.layer->name());
  stored.layer->adapter =
      std::make_unique<Adapter>(*stored.layer, AdapterOptions{rank, scale, stored.parts.size() > 1});
}

}  // namespace

void LoraOptions::validate() const {
  require(rank >= 1 && rank <= kMaxAdapterRank, "`lora.rank` takes a rank from 1 to {}, not {}",
          kMaxAdapterRank, rank);
  require(alpha.value_or(1) > 0 && std::isfinite(alpha.value_or(1)), "`lora.alpha` must be above 0, not {}",
          alpha.value_or(1));
}

void add_lora(LanguageModel& model, const LoraOptions& options) {
  options.validate();
  require_matching_layers("`lora.layers`", options.layers, model.parameters());
  model.freeze();
  const auto rank = static_cast<double>(options.rank);
  for (const StoredParameter& stored : stored_parameters(model)) {
    if (layer_name(*stored.parameter).empty()) continue;
    if (!stored.parameter->is_packed()) stored.parameter->freeze(options.base_format);
    if (options.layers.empty() || names_layer(options.layers, *stored.parameter))
      attach(stored, options.rank, options.alpha.value_or(2 * rank) / rank);
  }
}

void save_adapter(const Communicator& ranks, LanguageModel& model, const std::filesystem::path& folder,
                  const std::string& base_model) {
  Json config{{"peft_type", "LORA"},
              {"task_type", "CAUSAL_LM"},
              {"base_model_name_or_path", base_model},
              {"bias", "none"},
              {"lora_dropout", 0.0},
              {"fan_in_fan_out", family_of(model.config().arch).stores_transposed},
              {"inference_mode", true}};
  std::vector<TensorToWrite> tensors;
  for (const StoredParameter& stored : stored_parameters(model)) {
    if (stored.layer == nullptr || !stored.layer->adapter) continue;
    const Adapter& adapter = *stored.layer->adapter;
    const Json sizes{{"r", adapter.options.rank},
                     {"lora_alpha", adapter.options.scale * static_cast<double>(adapter.options.rank)}};
    require(
        adapter.pairs.size() == stored.parts.size() &&
            (tensors.empty() || (config["r"] == sizes["r"] && config["lora_alpha"] == sizes["lora_alpha"])),
        "the adapter of {} is not as add_lora makes them, so PEFT could not read it", stored.layer->name());
    config.update(sizes);
    for (size_t part = 0; const Adapter::Pair& pair : adapter.pairs) {
      for (const auto& [side, weight] : {std::pair('A', &pair.down.weight), std::pair('B', &pair.up.weight)})
        tensors.push_back({{tensor_name(stored.parts[part], side), "F32", weight->shape()},
                           [own = weight] { return own->gathered(); }});
      config["target_modules"].push_back(stored.parts[part++].module());
    }
  }
  require(!tensors.empty(), "the model has no adapters to save");
  write_weight_files(ranks, folder, tensors, INT64_MAX, kAdapterWeightsStem);
  if (ranks.rank() == 0) write_file(folder / kAdapterConfigFile, to_text(config, 2) + "\n");
  ranks.barrier();
}

void load_adapter(LanguageModel& model, const std::filesystem::path& folder) {
  const PeftAdapter adapter(folder);
  const TransformerConfig needed = adapter.adapted(model.config());
  require(needed.vocab == model.config().vocab && needed.is_tied() == model.config().is_tied(),
          "{} adds tokens or unties the head, so make the model from ModelFolder::with_adapter", folder);
  model.freeze();
  adapter.apply(model, model.config(), false);
}

}  // namespace mantissa
