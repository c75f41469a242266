// SmolLM3: Llama in which some layers have no RoPE. Those are also the ones that a window applies to.
#include "core/check.h"
#include "models/families/llama.h"

namespace mantissa {
namespace {

constexpr int64_t kUsualInterval = 4;

bool has_rope(const TransformerConfig& config, int64_t index) {
  return config.rope_layers.empty() ? (index + 1) % kUsualInterval != 0 : config.rope_layers[index];
}

LayerSpec layer(const TransformerConfig& config, int64_t index) {
  LayerSpec spec = llama_layer(config, index, !has_rope(config, index));
  spec.rope = has_rope(config, index);
  return spec;
}

TransformerConfig read(ConfigKeys& keys) {
  TransformerConfig config = read_llama_config(keys, Architecture::smollm3,
                                               {.vocab = 128256,
                                                .width = 2048,
                                                .layers = 36,
                                                .heads = 16,
                                                .kv_heads = 4,
                                                .context = 32768,
                                                .padding_token = 128004,
                                                .rope = {.theta = 2e6},
                                                .reads_attention_bias = true,
                                                .reads_mlp_bias = true});
  // Despite its name, this list has a 1 for each layer that does have RoPE.
  const std::vector<double> listed = keys.numbers("no_rope_layers");
  const int64_t interval = keys.whole({"no_rope_layer_interval"}).value_or(kUsualInterval);
  require(listed.empty() ? interval >= 1 : std::ssize(listed) >= config.layers,
          "no_rope_layers needs an entry for each layer, or no_rope_layer_interval must be at least 1");
  for (int64_t index = 0; index < config.layers; ++index)
    config.rope_layers.push_back(listed.empty() ? (index + 1) % interval != 0 : listed[index] != 0);
  config.sliding_window = keys.whole({"sliding_window"}).value_or(0);
  const bool slides = keys.flag({"use_sliding_window"}).value_or(false) && config.sliding_window != 0;
  read_layer_types(
      keys, [&](int64_t index) { return slides && !has_rope(config, index); }, config);
  return config;
}

Json write(const TransformerConfig& config) {
  Json settings = write_llama_config(config, "SmolLM3ForCausalLM");
  settings.update(write_layer_types(config));
  settings.update({{"attention_bias", config.attention_bias},
                   {"mlp_bias", config.mlp_bias},
                   {"use_sliding_window", config.sliding_window > 0}});
  for (int64_t index = 0; index < config.layers; ++index)
    settings["no_rope_layers"].push_back(has_rope(config, index) ? 1 : 0);
  return settings;
}

void require_gguf_fits(const TransformerConfig& config) {
  for (int64_t index = 0; index < config.layers; ++index)
    require(has_rope(config, index) == has_rope({}, index),
            "llama.cpp's SmolLM3 skips RoPE in every fourth layer, but no_rope_layers differs");
  require_plain_for_gguf(config);
}

}  // namespace

Family smollm3_family() {
  Family family = llama_family();
  family.name = "smollm3";
  family.model_types = {"smollm3"};
  family.ties_head = true;
  family.features = {.sliding_window = true, .chosen_sliding_layers = true, .chosen_rope_layers = true};
  family.layer = layer;
  family.read_config = read;
  family.write_config = write;
  family.start_token = 128000;
  family.end_token = 128001;
  family.gguf = {.architecture = "smollm3", .interleaves_rope = true, .require_fits = require_gguf_fits};
  return family;
}

}  // namespace mantissa
