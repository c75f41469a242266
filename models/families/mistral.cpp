// Mistral: Llama with a sliding window. If only some layers slide, `transformers` calls it Ministral.
#include "models/families/llama.h"

namespace mantissa {
namespace {

TransformerConfig read(ConfigKeys& keys) {
  TransformerConfig config =
      read_llama_config(keys, Architecture::mistral, {.mlp_width = 14336, .kv_heads = 8, .context = 131072});
  config.sliding_window = keys.whole_or("sliding_window", 4096).value_or(0);
  read_layer_types(
      keys, [&](int64_t /*index*/) { return config.sliding_window != 0; }, config);
  return config;
}

Json write(const TransformerConfig& config) {
  const bool is_mixed = config.sliding_window > 0 && std::ranges::count(config.sliding_layers, false) > 0;
  Json settings = write_llama_config(config, is_mixed ? "MinistralForCausalLM" : "MistralForCausalLM");
  settings.update(write_layer_types(config));
  settings["model_type"] = is_mixed ? "ministral" : "mistral";
  if (!is_mixed) settings.erase("layer_types");
  return settings;
}

}  // namespace

Family mistral_family() {
  Family family = llama_family();
  family.name = "mistral";
  family.model_types = {"mistral", "ministral"};
  family.features = {.sliding_window = true, .chosen_sliding_layers = true};
  family.validate = [](const TransformerConfig& config) { validate_llama(config, false, false); };
  family.read_config = read;
  family.write_config = write;
  return family;
}

}  // namespace mantissa
