#pragma once

// Everything that tells one family of models from another. Each family has a file in families/.

#include <nlohmann/json_fwd.hpp>
#include <span>

#include "kernels/elementwise.h"
#include "models/language_model.h"

namespace mantissa {

class ConfigKeys;

struct LayerSpec {
  NormOptions norm;
  bool rope;
  bool qkv_bias, attention_out_bias, mlp_bias;
  kernels::Activation activation;
  AttentionOptions attention{};
  bool head_norms = false;    // whether each query and key head is normalised, before RoPE
  bool branch_norms = false;  // whether the outputs of attention and of the MLP are normalised too
  bool sliding_rope = false;  // whether RoPE takes the config's `sliding_rope_theta`

  // The MLP's first layer holds a gate and an up projection, or just one projection.
  int64_t mlp_sections() const { return activation.gated ? 2 : 1; }
};

// What other programs call one of our modules. If they store a fused layer as several modules, it has a name
// for each section of its `Split`.
struct ModuleNames {
  std::string_view own;  // without "blocks.N."
  std::vector<std::string_view> hugging_face, gguf;
};

// Which of the rarer settings of `TransformerConfig` a family has.
struct Features {
  bool sliding_window = false, chosen_sliding_layers = false, chosen_rope_layers = false,
       partial_rope = false;
  bool scalars = false;  // `query_scalar` and `logit_cap`
};

// The family as llama.cpp has it.
struct GgufFamily {
  std::string_view architecture;
  // Whether its RoPE pairs adjacent channels, whereas ours pairs the two halves of a head.
  bool interleaves_rope = false;
  // Throws if it cannot run the model.
  void (*require_fits)(const TransformerConfig& config) = nullptr;
  bool slides = false;  // whether it has the family's sliding window
  // What it multiplies the scores by, if that may differ from the model's own scale.
  double (*score_scale)(const TransformerConfig& config) = nullptr;
};

struct Family {
  std::string_view name;  // of `Architecture`
  std::vector<std::string_view>
      model_types;  // in config.json; the first is written unless `write_config` gives one
  bool learns_positions;
  bool scales_embedding = false;  // by the root of the width
  bool has_sliding_rope = false;  // whether some layers' specs have `sliding_rope`
  bool ties_head;                 // unless the config says otherwise
  Features features{};
  LayerSpec (*layer)(const TransformerConfig& config, int64_t index);
  // Throws for settings that the family lacks.
  void (*validate)(const TransformerConfig& config);

  // The family's own keys in config.json. An absent key takes `transformers`' default, because that library
  // omits default values when it saves.
  TransformerConfig (*read_config)(ConfigKeys& keys);
  nlohmann::json (*write_config)(const TransformerConfig& config);
  std::optional<int32_t> start_token{}, end_token{};  // the defaults of bos_token_id and eos_token_id
  std::string_view block_prefix;                      // in Hugging Face's names, before a block's number
  bool stores_transposed;            // whether Hugging Face stores the blocks' matrices as [inputs, outputs]
  std::vector<ModuleNames> modules;  // in the order of a GGUF file

  GgufFamily gguf;
};

Family gpt2_family();
Family llama_family();
Family qwen2_family();
Family qwen3_family();
Family gemma3_family();
Family mistral_family();
Family phi3_family();
Family smollm3_family();

// In the order of `Architecture`.
std::span<const Family> families();
inline const Family& family_of(Architecture arch) { return families()[static_cast<size_t>(arch)]; }
inline LayerSpec layer_spec(const TransformerConfig& config, int64_t index) {
  return family_of(config.arch).layer(config, index);
}

// Whether any layer attends only within the config's window.
bool has_window(const TransformerConfig& config);

// A parameter, and its row in the family's table of modules.
struct NamedParameter {
  Parameter* parameter;
  const ModuleNames* names;
  int64_t block;  // −1 outside the blocks
  bool is_bias;

  // How many of the parameter's rows each of `count` stored modules takes.
  std::vector<int64_t> rows_of_parts(size_t count) const;
};

// The model's parameters in the order of their declaration, without those of adapters.
std::vector<NamedParameter> named_parameters(const LanguageModel& model);

}  // namespace mantissa
