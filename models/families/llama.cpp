// Llama: RMSNorm, RoPE, grouped queries and a SwiGLU MLP.

#include "models/families/llama.h"

#include "core/check.h"
#include "models/rope_table.h"

namespace mantissa {
namespace {

TransformerConfig read(ConfigKeys& keys) {
  return read_llama_config(keys, Architecture::llama, {.reads_attention_bias = true, .reads_mlp_bias = true});
}

Json write(const TransformerConfig& config) {
  Json settings = write_llama_config(config, "LlamaForCausalLM");
  settings.update({{"attention_bias", config.attention_bias}, {"mlp_bias", config.mlp_bias}});
  return settings;
}

}  // namespace

LayerSpec llama_layer(const TransformerConfig& config, int64_t index, bool slides_by_default) {
  const bool slides = config.sliding_layers.empty() ? slides_by_default : config.sliding_layers[index];
  return {.norm = {NormOptions::Kind::rms, config.norm_epsilon},
          .rope = true,
          .qkv_bias = config.attention_bias,
          .attention_out_bias = config.attention_bias,
          .mlp_bias = config.mlp_bias,
          .activation = {.gated = true},
          .attention = {.window = slides ? config.sliding_window : 0}};
}

void validate_llama(const TransformerConfig& config, bool has_attention_bias, bool has_mlp_bias) {
  require(has_attention_bias || !config.attention_bias, "{} has no attention_bias", name_of(config.arch));
  require(has_mlp_bias || !config.mlp_bias, "{} has no mlp_bias", name_of(config.arch));
  validate_rope(config);
}

TransformerConfig read_llama_config(ConfigKeys& keys, Architecture arch, const LlamaDefaults& defaults) {
  TransformerConfig config{.arch = arch};
  config.layers = keys.whole({"num_hidden_layers"}).value_or(defaults.layers);
  require(config.layers <= TransformerConfig::kMaxLayers, "num_hidden_layers {} is over the limit of {}",
          config.layers, TransformerConfig::kMaxLayers);
  config.heads = keys.whole({"num_attention_heads"}).value_or(defaults.heads);
  config.kv_heads = keys.whole_or("num_key_value_heads", defaults.kv_heads);
  config.head_size = keys.whole_or("head_dim", defaults.head_size);
  config.width = keys.whole({"hidden_size"}).value_or(defaults.width);
  config.context = keys.whole({"max_position_embeddings"}).value_or(defaults.context);
  config.vocab = keys.whole({"vocab_size"}).value_or(defaults.vocab);
  config.mlp_width = keys.whole({"intermediate_size"}).value_or(defaults.mlp_width);
  config.norm_epsilon = static_cast<float>(keys.number({"rms_norm_eps"}).value_or(defaults.norm_epsilon));
  config.attention_bias = keys.flag({"attention_bias"}).value_or(false) && defaults.reads_attention_bias;
  config.mlp_bias = keys.flag({"mlp_bias"}).value_or(false) && defaults.reads_mlp_bias;
  // Early Llama conversions store -1, and PyTorch counts a negative index from the end.
  if (const auto token = keys.whole_or(
          "pad_token_id", defaults.padding_token < config.vocab ? defaults.padding_token : std::nullopt))
    config.padding_token = *token + (*token < 0 ? config.vocab : 0);
  const std::string activation = keys.text({"hidden_act"}).value_or("silu");
  require(activation == "silu" || activation == "swish", "hidden_act '{}' is not implemented; only silu is",
          activation);
  read_rope(keys, defaults.rope, config);
  require(config.rotary_share == 1 || family_of(arch).features.partial_rope,
          "partial_rotary_factor = {} is not implemented for {}", config.rotary_share, name_of(arch));
  return config;
}

Json write_llama_config(const TransformerConfig& config, const char* class_name) {
  Json settings{{"architectures", {class_name}},
                {"num_hidden_layers", config.layers},
                {"num_attention_heads", config.heads},
                {"num_key_value_heads", config.attention_heads().keys},
                {"head_dim", config.attention_heads().size},
                {"hidden_size", config.width},
                {"max_position_embeddings", config.context},
                {"intermediate_size", config.mlp_units()},
                {"rms_norm_eps", widened_as_decimal(config.norm_epsilon)},
                {"hidden_act", "silu"},
                {"pad_token_id", config.padding_token ? Json(*config.padding_token) : Json()}};
  settings.update(write_rope(config));
  return settings;
}

void read_layer_types(ConfigKeys& keys, FunctionRef<bool(int64_t)> otherwise, TransformerConfig& config) {
  const std::vector<std::string> types = keys.texts("layer_types");
  require(types.empty() || std::ssize(types) == config.layers, "layer_types has {} entries for {} layers",
          types.size(), config.layers);
  for (int64_t layer = 0; layer < config.layers; ++layer) {
    const bool slides = types.empty() ? otherwise(layer) : types[layer] == "sliding_attention";
    require(types.empty() || slides || types[layer] == "full_attention",
            "layer_types has '{:.40}', which is not implemented", types.empty() ? "" : types[layer]);
    require(!slides || config.sliding_window != 0,
            "layer_types has sliding layers, but no sliding_window is in force");
    config.sliding_layers.push_back(slides);
  }
}

Json write_layer_types(const TransformerConfig& config) {
  Json types = Json::array();
  for (int64_t layer = 0; layer < config.layers; ++layer) {
    const LayerSpec spec = layer_spec(config, layer);
    types.push_back(spec.attention.window > 0 || spec.sliding_rope ? "sliding_attention" : "full_attention");
  }
  return {{"layer_types", types},
          {"sliding_window", config.sliding_window > 0 ? Json(config.sliding_window) : Json()}};
}

void require_plain_for_gguf(const TransformerConfig& config) {
  require(!config.attention_bias && !config.mlp_bias, "llama.cpp's {} has no attention_bias or mlp_bias",
          name_of(config.arch));
  const RopeScaling::Kind kind = config.rope_scaling ? config.rope_scaling->kind : RopeScaling::Kind::linear;
  require(kind == RopeScaling::Kind::linear || kind == RopeScaling::Kind::yarn,
          "llama.cpp's {} has no Llama 3 RoPE or longrope", name_of(config.arch));
}

Family llama_family() {
  return {.name = "llama",
          .model_types = {"llama"},
          .learns_positions = false,
          .ties_head = false,
          .layer = [](const TransformerConfig& config, int64_t index) { return llama_layer(config, index); },
          .validate = [](const TransformerConfig& config) { validate_llama(config, true, true); },
          .read_config = read,
          .write_config = write,
          .start_token = 1,
          .end_token = 2,
          .block_prefix = "model.layers.",
          .stores_transposed = false,
          .modules = {{"token_embedding", {"model.embed_tokens"}, {"token_embd"}},
                      {"final_norm", {"model.norm"}, {"output_norm"}},
                      {"head", {"lm_head"}, {"output"}},
                      {"attention_norm", {"input_layernorm"}, {"attn_norm"}},
                      {"mlp_norm", {"post_attention_layernorm"}, {"ffn_norm"}},
                      {"qkv",
                       {"self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"},
                       {"attn_q", "attn_k", "attn_v"}},
                      {"mlp_in", {"mlp.gate_proj", "mlp.up_proj"}, {"ffn_gate", "ffn_up"}},
                      {"attention_out", {"self_attn.o_proj"}, {"attn_output"}},
                      {"mlp_out", {"mlp.down_proj"}, {"ffn_down"}}},
          .gguf = {.architecture = "llama", .interleaves_rope = true}};
}

}  // namespace mantissa
