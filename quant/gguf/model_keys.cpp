#include "quant/gguf/model_keys.h"

#include <algorithm>
#include <cmath>

#include "core/check.h"
#include "models/family.h"
#include "models/rope_table.h"

namespace mantissa::gguf {
namespace {

using Kind = RopeScaling::Kind;

// Adds keys under the architecture's name.
struct Keys {
  template <class Value>
  void add(std::string_view key, Value value) const {
    metadata.add(fmt::format("{}.{}", architecture, key), value);
  }

  Metadata& metadata;
  std::string_view architecture;
};

void add_rope(const TransformerConfig& config, const Keys& keys) {
  keys.add("rope.dimension_count", rotated_channels(config));
  keys.add("rope.freq_base", static_cast<float>(config.rope_theta));
  if (!config.rope_scaling || config.rope_scaling->kind == Kind::llama3) return;
  const RopeScaling& scaling = *config.rope_scaling;
  double gain = scaling.attention_factor;
  if (scaling.kind == Kind::longrope) {
    keys.add("rope.scaling.type", std::string_view("longrope"));
  } else {
    keys.add("rope.scaling.type", std::string_view(scaling.kind == Kind::yarn ? "yarn" : "linear"));
    keys.add("rope.scaling.factor", static_cast<float>(scaling.factor));
  }
  if (scaling.kind == Kind::linear) return;
  if (scaling.kind == Kind::yarn) {
    require(scaling.low_frequency_factor == 1 && scaling.high_frequency_factor == 32 && scaling.truncates,
            "llama.cpp's YaRN has only the usual beta_fast, beta_slow and truncate");
    gain /= 1 + 0.1 * std::log(scaling.factor);  // which llama.cpp applies by itself
    require(!family_of(config.arch).has_sliding_rope,
            "llama.cpp would apply some of YaRN to the sliding layers too");
  }
  keys.add("rope.scaling.original_context_length", scaling.original_context);
  keys.add("rope.scaling.attn_factor", static_cast<float>(gain));
}

// llama.cpp takes the layers' pattern as a period, in which the last layer is the global one.
void add_window(const TransformerConfig& config, const Keys& keys) {
  int64_t period = 1;
  while (period <= config.layers && layer_spec(config, period - 1).sliding_rope) ++period;
  for (int64_t layer = 0; layer < config.layers; ++layer)
    require(layer_spec(config, layer).sliding_rope == ((layer + 1) % period != 0),
            "llama.cpp needs layer_types that repeat, with one global layer after the sliding ones");
  keys.add("attention.sliding_window", config.sliding_window > 0 ? config.sliding_window : config.context);
  keys.add("attention.sliding_window_pattern", period);
  keys.add("rope.freq_base_swa", static_cast<float>(config.sliding_rope_theta));
}

TensorEntry divisors(const char* name, TransformerConfig config, RopeVariant variant) {
  const std::vector<double> scaled = rope_frequencies(config, variant);
  config.rope_scaling = {};
  std::vector<float> values(scaled.size());
  std::ranges::transform(rope_frequencies(config), scaled, values.begin(),
                         [](double plain, double own) { return static_cast<float>(plain / own); });
  return {name, {std::ssize(values)}, Type::f32, [values] {
            return std::string(reinterpret_cast<const char*>(values.data()), values.size() * sizeof(float));
          }};
}

}  // namespace

std::vector<std::string> add_architecture(const TransformerConfig& config, Metadata& metadata) {
  const GgufFamily& family = family_of(config.arch).gguf;
  require(config.experts.count == 0,
          "a model with experts cannot be written as GGUF; mantissa quantize packs it as a folder");
  if (family.require_fits != nullptr) family.require_fits(config);
  const Keys keys{metadata, family.architecture};
  const Heads heads = config.attention_heads();
  // Attention without the window gives the model's results only up to the window's length.
  const int64_t context =
      !family.slides && has_window(config) ? std::min(config.sliding_window, config.context) : config.context;
  metadata.add("general.architecture", family.architecture);
  keys.add("block_count", config.layers);
  keys.add("context_length", context);
  keys.add("embedding_length", config.width);
  keys.add("feed_forward_length", config.mlp_units());
  keys.add("attention.head_count", heads.queries);
  if (layer_spec(config, 0).norm.kind == NormOptions::Kind::layer) {
    keys.add("attention.layer_norm_epsilon", config.norm_epsilon);
    return {};
  }
  keys.add("attention.head_count_kv", heads.keys);
  keys.add("attention.layer_norm_rms_epsilon", config.norm_epsilon);
  for (const char* key : {"attention.key_length", "attention.value_length"}) keys.add(key, heads.size);
  add_rope(config, keys);
  keys.add("vocab_size", config.vocab);
  if (family.slides) add_window(config, keys);
  if (config.logit_cap > 0) keys.add("final_logit_softcapping", config.logit_cap);
  std::vector<std::string> notes;
  if (context < config.context)
    notes.push_back(fmt::format(
        "llama.cpp's {} has no sliding window, so the file's context is the window's {} tokens, up "
        "to which the results agree",
        family.architecture, context));
  if (config.rope_scaling && config.rope_scaling->kind == Kind::longrope)
    notes.push_back(fmt::format(
        "llama.cpp chooses longrope's factors by its -c, so short texts agree only with -c {} or less",
        config.rope_scaling->original_context));
  return notes;
}

std::vector<TensorEntry> rope_tensors(const TransformerConfig& config) {
  const Kind kind = config.rope_scaling ? config.rope_scaling->kind : Kind::linear;
  if (kind == Kind::llama3) return {divisors("rope_freqs.weight", config, RopeVariant::usual)};
  if (kind != Kind::longrope) return {};
  return {divisors("rope_factors_long.weight", config, RopeVariant::extended),
          divisors("rope_factors_short.weight", config, RopeVariant::usual)};
}

}  // namespace mantissa::gguf
