#include "models/families/mixtures.h"

#include <algorithm>

#include "core/check.h"
#include "models/families/llama.h"

namespace mantissa {
namespace {

constexpr const char* kOwnType = "mantissa_moe";
constexpr const char* kFamilyKey = "mantissa_family";

bool slides_alike(const TransformerConfig& config) {
  return config.sliding_window == 0 || std::ranges::count(config.sliding_layers, false) == 0;
}

bool is_mixtral(const TransformerConfig& config) {
  return (config.arch == Architecture::llama || config.arch == Architecture::mistral) &&
         !config.attention_bias && !config.mlp_bias && slides_alike(config) && config.experts.normalizes &&
         config.layers_with_experts() == config.layers;
}

bool is_qwen(const TransformerConfig& config) {
  return config.arch == Architecture::qwen3 && slides_alike(config);
}

void read_counts(ConfigKeys& keys, int64_t count, int64_t active, TransformerConfig& config) {
  config.experts.count = keys.whole({"num_local_experts", "num_experts"}).value_or(count);
  config.experts.active = keys.whole({"num_experts_per_tok"}).value_or(active);
  keys.number({"router_aux_loss_coef"});  // training takes `balance_loss`
}

// Qwen3-MoE's keys for its experts, which our own type has too.
void read_qwen_experts(ConfigKeys& keys, TransformerConfig& config) {
  read_counts(keys, 128, 8, config);
  config.experts.width = keys.whole({"moe_intermediate_size"}).value_or(768);
  config.experts.normalizes = keys.flag({"norm_topk_prob"}).value_or(false);
  const int64_t step = keys.whole({"decoder_sparse_step"}).value_or(1);
  require(step >= 1, "decoder_sparse_step must be at least 1, not {}", step);
  const std::vector<double> dense = keys.numbers("mlp_only_layers");
  for (int64_t layer = 0; layer < std::min(config.layers, TransformerConfig::kMaxLayers); ++layer)
    config.experts.layers.push_back((layer + 1) % step == 0 &&
                                    std::ranges::count(dense, static_cast<double>(layer)) == 0);
}

Json write_qwen_experts(const TransformerConfig& config) {
  Json dense = Json::array();
  for (int64_t layer = 0; layer < config.layers; ++layer) {
    if (!config.has_experts_in(layer)) dense.push_back(layer);
  }
  return {{"num_experts", config.experts.count},
          {"moe_intermediate_size", config.expert_units()},
          {"norm_topk_prob", config.experts.normalizes},
          {"decoder_sparse_step", 1},
          {"mlp_only_layers", dense}};
}

TransformerConfig read_mixtral(ConfigKeys& keys) {
  TransformerConfig config = read_llama_config(
      keys, Architecture::mistral,
      {.mlp_width = 14336, .kv_heads = 8, .context = 131072, .norm_epsilon = 1e-5, .rope = {.theta = 1e6}});
  config.sliding_window = keys.whole({"sliding_window"}).value_or(0);
  // Without a window the two families compute alike, so this only restores the name that a new model had.
  if (keys.text({kFamilyKey}) == name_of(Architecture::llama) && config.sliding_window == 0)
    config.arch = Architecture::llama;
  read_counts(keys, 8, 2, config);
  require(config.experts.count >= 1, "num_local_experts must be at least 1, not {}", config.experts.count);
  const double jitter = keys.number({"router_jitter_noise"}).value_or(0);
  require(jitter == 0,
          "router_jitter_noise = {} is not implemented; it acts only in training, so set it to 0", jitter);
  return config;
}

TransformerConfig read_qwen(ConfigKeys& keys) {
  TransformerConfig config = read_llama_config(keys, Architecture::qwen3,
                                               {.vocab = 151936,
                                                .width = 2048,
                                                .mlp_width = 6144,
                                                .layers = 24,
                                                .kv_heads = 4,
                                                .context = 32768,
                                                .reads_attention_bias = true});
  // Unlike in Qwen3, the window is for all layers.
  const int64_t window = keys.whole_or("sliding_window", 4096).value_or(0);
  if (keys.flag({"use_sliding_window"}).value_or(false)) config.sliding_window = window;
  read_qwen_experts(keys, config);
  return config;
}

}  // namespace

std::optional<TransformerConfig> read_mixture_config(const std::string& model_type, ConfigKeys& keys) {
  if (model_type == "mixtral") return read_mixtral(keys);
  if (model_type == "qwen3_moe") return read_qwen(keys);
  if (model_type != kOwnType) return {};
  TransformerConfig config =
      family_of(architecture_named(keys.text({kFamilyKey}).value_or(""))).read_config(keys);
  read_qwen_experts(keys, config);
  return config;
}

Json write_mixture_config(const TransformerConfig& config) {
  const Json window = config.sliding_window > 0 ? Json(config.sliding_window) : Json();
  Json settings;
  if (is_mixtral(config)) {
    settings = write_llama_config(config, "MixtralForCausalLM");
    settings.update({{"model_type", "mixtral"},
                     {"num_local_experts", config.experts.count},
                     {"intermediate_size", config.expert_units()},
                     {"sliding_window", window}});
    if (config.arch == Architecture::llama) settings[kFamilyKey] = name_of(config.arch);
  } else if (is_qwen(config)) {
    settings = write_llama_config(config, "Qwen3MoeForCausalLM");
    settings.update({{"model_type", "qwen3_moe"},
                     {"attention_bias", config.attention_bias},
                     {"sliding_window", window},
                     {"use_sliding_window", config.sliding_window > 0}});
    settings.update(write_qwen_experts(config));
  } else {
    settings = family_of(config.arch).write_config(config);
    settings.erase("architectures");
    settings.update({{"model_type", kOwnType}, {kFamilyKey, name_of(config.arch)}});
    settings.update(write_qwen_experts(config));
  }
  settings["num_experts_per_tok"] = config.experts.active;
  return settings;
}

std::vector<std::string> mixture_modules(const TransformerConfig& config, const NamedParameter& named) {
  const std::string layer = is_mixtral(config) ? "block_sparse_moe" : "mlp";
  if (named.parameter->is_router()) return {layer + ".gate"};
  const std::string expert = fmt::format("{}.experts.{}.", layer, *named.parameter->expert_role()->index);
  if (is_mixtral(config))
    return named.names->own == "mlp_in" ? std::vector{expert + "w1", expert + "w3"}
                                        : std::vector{expert + "w2"};
  std::vector<std::string> modules;
  modules.reserve(named.names->hugging_face.size());
  for (const std::string_view dense : named.names->hugging_face)
    modules.push_back(expert + std::string(dense.substr(dense.find('.') + 1)));
  return modules;
}

std::string stacked_name(const NamedParameter& named) {
  if (named.parameter->is_router()) return "mlp.gate.weight";
  return named.names->own == "mlp_in" ? "mlp.experts.gate_up_proj" : "mlp.experts.down_proj";
}

}  // namespace mantissa
