// Qwen3: Llama with a norm on each query and key head.
#include "models/families/llama.h"

namespace mantissa {
namespace {

LayerSpec layer(const TransformerConfig& config, int64_t index) {
  LayerSpec spec = llama_layer(config, index);
  spec.head_norms = true;
  return spec;
}

TransformerConfig read(ConfigKeys& keys) {
  TransformerConfig config = read_llama_config(keys, Architecture::qwen3,
                                               {.vocab = 151936,
                                                .mlp_width = 22016,
                                                .kv_heads = 32,
                                                .head_size = 128,
                                                .context = 32768,
                                                .reads_attention_bias = true});
  read_qwen_window(keys, config);
  return config;
}

Json write(const TransformerConfig& config) {
  Json settings = write_llama_config(config, "Qwen3ForCausalLM");
  settings.update(write_qwen_window(config));
  settings["attention_bias"] = config.attention_bias;
  return settings;
}

}  // namespace

Family qwen3_family() {
  Family family = qwen2_family();
  family.name = "qwen3";
  family.model_types = {"qwen3"};
  family.layer = layer;
  family.validate = [](const TransformerConfig& config) { validate_llama(config, true, false); };
  family.read_config = read;
  family.write_config = write;
  family.modules.push_back({"query_norm", {"self_attn.q_norm"}, {"attn_q_norm"}});
  family.modules.push_back({"key_norm", {"self_attn.k_norm"}, {"attn_k_norm"}});
  family.gguf = {.architecture = "qwen3", .require_fits = require_plain_for_gguf};
  return family;
}

}  // namespace mantissa
