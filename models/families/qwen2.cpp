// Qwen2: Llama with biases on the queries, keys and values.
#include "core/check.h"
#include "models/families/llama.h"

namespace mantissa {
namespace {

LayerSpec layer(const TransformerConfig& config, int64_t index) {
  LayerSpec spec = llama_layer(config, index);
  spec.qkv_bias = true;
  return spec;
}

TransformerConfig read(ConfigKeys& keys) {
  TransformerConfig config = read_llama_config(
      keys, Architecture::qwen2, {.vocab = 151936, .mlp_width = 22016, .kv_heads = 32, .context = 32768});
  read_qwen_window(keys, config);
  return config;
}

Json write(const TransformerConfig& config) {
  Json settings = write_llama_config(config, "Qwen2ForCausalLM");
  settings.update(write_qwen_window(config));
  return settings;
}

void require_gguf_fits(const TransformerConfig& config) {
  require(config.attention_heads().query_columns() == config.width,
          "llama.cpp's Qwen2 has no head_dim of its own");
  require_plain_for_gguf(config);
}

}  // namespace

void read_qwen_window(ConfigKeys& keys, TransformerConfig& config) {
  const int64_t window = keys.whole_or("sliding_window", 4096).value_or(0);
  const int64_t first = keys.whole({"max_window_layers"}).value_or(28);
  if (keys.flag({"use_sliding_window"}).value_or(false)) config.sliding_window = window;
  read_layer_types(
      keys, [&](int64_t index) { return config.sliding_window != 0 && index >= first; }, config);
}

Json write_qwen_window(const TransformerConfig& config) {
  Json settings = write_layer_types(config);
  const Json& types = settings["layer_types"];
  settings["max_window_layers"] = std::find(types.begin(), types.end(), "sliding_attention") - types.begin();
  settings["use_sliding_window"] = config.sliding_window > 0;
  return settings;
}

Family qwen2_family() {
  Family family = llama_family();
  family.name = "qwen2";
  family.model_types = {"qwen2"};
  family.features = {.sliding_window = true, .chosen_sliding_layers = true};
  family.layer = layer;
  family.validate = [](const TransformerConfig& config) { validate_llama(config, false, false); };
  family.read_config = read;
  family.write_config = write;
  family.start_token = family.end_token = std::nullopt;
  family.gguf = {.architecture = "qwen2", .require_fits = require_gguf_fits};
  return family;
}

}  // namespace mantissa
