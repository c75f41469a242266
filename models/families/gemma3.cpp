// Gemma 3's text model: norms before and after each branch and on each query and key head, a GeGLU MLP, and
// five sliding layers with a RoPE of their own for each global one.
#include <cmath>
#include "core/check.h"
#include "models/families/llama.h"

namespace mantissa {
namespace {

constexpr int64_t kUsualPeriod = 6;

double score_scale(const TransformerConfig& config) {
  return 1 / std::sqrt(config.query_scalar.value_or(config.attention_heads().size));
}

bool slides(const TransformerConfig& config, int64_t index) {
  return config.sliding_layers.empty() ? (index + 1) % kUsualPeriod != 0 : config.sliding_layers[index];
}

LayerSpec layer(const TransformerConfig& config, int64_t index) {
  LayerSpec spec = llama_layer(config, index, slides(config, index));
  spec.norm.zero_centered_gain = true;
  spec.activation.op = kernels::Unary::gelu_tanh;
  spec.attention.scale = static_cast<float>(score_scale(config));
  spec.head_norms = spec.branch_norms = true;
  spec.sliding_rope = slides(config, index);
  return spec;
}

void validate(const TransformerConfig& config) {
  validate_llama(config, true, false);
  require(config.query_scalar.value_or(1) > 0 && config.logit_cap >= 0 && std::isfinite(config.logit_cap) &&
              config.sliding_rope_theta > 0,
          "query_pre_attn_scalar, final_logit_softcapping and rope_local_base_freq must be above 0");
}

// A model that also takes images has the text model's keys in text_config, and some of its own for the
// images.
void keep_the_text_model(ConfigKeys& keys) {
  std::optional<ConfigKeys> text = keys.object({"text_config"}, "text_config");
  if (!text) return;
  text->only("model_type", "gemma3_text");
  Json all = text->rest();
  for (const auto& [name, value] : keys.rest().items()) {
    const bool is_for_images =
        name == "vision_config" || name == "mm_tokens_per_image" || name.ends_with("_token_index");
    if (!is_for_images && !value.is_null()) all[name] = value;
  }
  keys = ConfigKeys(all);
}

// Version 5 of `transformers` has a group of RoPE's keys for each kind of layer. This returns the sliding
// layers' base, and leaves the global layers' group as any other family has it.
double read_sliding_theta(ConfigKeys& keys) {
  const double theta = keys.number({"rope_local_base_freq"}).value_or(10000);
  std::optional<ConfigKeys> groups = keys.object({"rope_parameters"}, "rope_parameters");
  if (!groups) return theta;
  Json all = keys.rest();
  if (const auto global = groups->object({"full_attention"}, "full_attention"))
    all["rope_parameters"] = global->rest();
  keys = ConfigKeys(all);
  ConfigKeys sliding =
      groups->object({"sliding_attention"}, "sliding_attention").value_or(ConfigKeys(Json::object()));
  sliding.only("rope_type", "default");
  sliding.only("type", "default");
  const double own = sliding.number({"rope_theta"}).value_or(theta);
  require(groups->rest().empty() && sliding.rest().empty(),
          "Gemma 3's rope_parameters take only full_attention, and sliding_attention with a rope_theta");
  return own;
}

TransformerConfig read(ConfigKeys& keys) {
  keep_the_text_model(keys);
  const double sliding_theta = read_sliding_theta(keys);
  // `transformers` never applies these two.
  keys.text({"hidden_act"});
  keys.number({"attn_logit_softcapping"});
  TransformerConfig config = read_llama_config(keys, Architecture::gemma3,
                                               {.vocab = 262208,
                                                .width = 2304,
                                                .mlp_width = 9216,
                                                .layers = 26,
                                                .heads = 8,
                                                .kv_heads = 4,
                                                .head_size = 256,
                                                .context = 131072,
                                                .padding_token = 0,
                                                .rope = {.theta = 1e6},
                                                .reads_attention_bias = true});
  keys.only("hidden_activation", "gelu_pytorch_tanh");
  keys.only("use_bidirectional_attention", false);
  config.sliding_rope_theta = sliding_theta;
  config.query_scalar = keys.number({"query_pre_attn_scalar"}).value_or(256);
  config.logit_cap = static_cast<float>(keys.number({"final_logit_softcapping"}).value_or(0));
  config.sliding_window = keys.whole_or("sliding_window", 4096).value_or(0);
  const int64_t period = keys.whole({"sliding_window_pattern"}).value_or(kUsualPeriod);
  require(period >= 1, "sliding_window_pattern must be at least 1, not {}", period);
  read_layer_types(
      keys, [&](int64_t index) { return (index + 1) % period != 0; }, config);
  return config;
}

Json write(const TransformerConfig& config) {
  Json settings = write_llama_config(config, "Gemma3ForCausalLM");
  settings.erase("hidden_act");
  settings.update(write_layer_types(config));
  const double scalar = config.query_scalar.value_or(config.attention_heads().size);
  settings.update(
      {{"hidden_activation", "gelu_pytorch_tanh"},
       {"attention_bias", config.attention_bias},
       {"sliding_window", config.sliding_window > 0 ? config.sliding_window : config.context},
       {"rope_local_base_freq", config.sliding_rope_theta},
       // `transformers` checks that this is an integer.
       {"query_pre_attn_scalar", scalar == std::trunc(scalar) ? Json(std::llround(scalar)) : Json(scalar)},
       {"final_logit_softcapping",
        config.logit_cap > 0 ? Json(widened_as_decimal(config.logit_cap)) : Json()}});
  return settings;
}

// llama.cpp stores no scale, and knows the one published size whose scale is not the usual by its depth.
double gguf_score_scale(const TransformerConfig& config) {
  return 1 / std::sqrt(config.layers == 62 ? config.width / config.heads : config.attention_heads().size);
}

}  // namespace

Family gemma3_family() {
  Family family = qwen3_family();
  family.name = "gemma3";
  family.model_types = {"gemma3_text", "gemma3"};
  family.scales_embedding = family.has_sliding_rope = family.ties_head = family.features.scalars = true;
  family.layer = layer;
  family.validate = validate;
  family.read_config = read;
  family.write_config = write;
  family.start_token = 2;
  family.end_token = 1;
  std::ranges::find(family.modules, "mlp_norm", &ModuleNames::own)->hugging_face = {
      "pre_feedforward_layernorm"};
  family.modules.push_back({"attention_out_norm", {"post_attention_layernorm"}, {"post_attention_norm"}});
  family.modules.push_back({"mlp_out_norm", {"post_feedforward_layernorm"}, {"post_ffw_norm"}});
  family.gguf = {.architecture = "gemma3",
                 .require_fits = require_plain_for_gguf,
                 .slides = true,
                 .score_scale = gguf_score_scale};
  return family;
}

}  // namespace mantissa
