#pragma once

#include <cstdint>
#include <optional>
#include <string_view>
#include <vector>

#include "core/heads.h"

namespace mantissa {

// GPT-2 has LayerNorm, learned positions and biases. Llama has RMSNorm, RoPE and a SwiGLU MLP.
// The others are relatives of Llama, which docs/models.md tells apart.
enum class Architecture : uint8_t { gpt2, llama, qwen2, qwen3, gemma3, mistral, phi3, smollm3 };

Architecture architecture_named(std::string_view name);
std::string_view name_of(Architecture architecture);

enum class Activation : uint8_t { gelu_tanh, gelu, relu, silu };

// How RoPE's wavelengths are stretched for a longer context.
struct RopeScaling {
  // `linear` stretches all wavelengths by `factor`. `llama3` and `yarn` stretch the long ones, keep the short
  // ones, and interpolate between them. `longrope` has a factor for each.
  enum class Kind : uint8_t { llama3, linear, yarn, longrope };

  double factor = 8;
  // Waves that turn fewer times than the first of these within the original context are stretched in full,
  // and those that turn more often than the second are kept. YaRN calls them beta_slow and beta_fast.
  double low_frequency_factor = 1;
  double high_frequency_factor = 4;
  int64_t original_context = 8192;
  Kind kind = Kind::llama3;
  double attention_factor = 1;  // multiplies the cosines and sines, for `yarn` and `longrope`
  bool truncates = true;        // whether YaRN rounds the interpolated range outwards to whole pairs
  // For sequences within the original context, and for longer ones.
  std::vector<double> short_factors{}, long_factors{};
};

// A mixture of experts in place of each MLP.
struct ExpertsConfig {
  static constexpr int64_t kMost = 4096;

  int64_t count = 0;               // 0 for a dense model
  int64_t active = 2;              // how many of them a token takes
  std::optional<int64_t> width{};  // inside each; by default the MLP's
  bool normalizes = true;          // whether a token's weights are divided by their sum
  std::vector<bool> layers{};      // which layers have experts; by default all
};

struct TransformerConfig {
  static constexpr int64_t kMaxLayers = 65536;
  static constexpr int64_t kMaxSize = (int64_t{1} << 31) - 1;  // the limit of every other dimension

  Architecture arch = Architecture::gpt2;
  int64_t layers = 4;
  int64_t heads = 4;
  std::optional<int64_t> kv_heads{};  // Llama only; by default `heads`
  int64_t width = 128;
  int64_t context = 64;
  int64_t vocab = 256;
  std::optional<int64_t> head_size{};  // Llama only; by default width / heads
  // The default is 4 × width, or for Llama 8/3 × width rounded up to a multiple of 32.
  std::optional<int64_t> mlp_width{};
  std::optional<bool> tied_head{};  // by default true for GPT-2, Gemma 3 and SmolLM3
  float dropout = 0;                // applied to the embeddings and to each residual branch
  float norm_epsilon = 1e-5F;
  Activation activation = Activation::gelu_tanh;  // GPT-2 only

  // The remaining settings apply to Llama and its relatives.
  bool attention_bias = false;
  bool mlp_bias = false;
  double rope_theta = 10000;
  std::optional<RopeScaling> rope_scaling{};
  std::optional<int64_t> padding_token{};

  // The keys that a query of a sliding layer sees, its own included. With 0, it sees all. Llama has no
  // window.
  int64_t sliding_window = 0;
  std::vector<bool> sliding_layers{};  // by default the family's pattern
  std::vector<bool> rope_layers{};     // SmolLM3 only; by default all but every fourth
  double rotary_share = 1;             // Phi-3 only: the share of each head's channels that RoPE turns
  // Gemma 3 only. Its sliding layers have this base, and no scaling.
  double sliding_rope_theta = 10000;
  std::optional<double> query_scalar{};  // scores are divided by its root; by default the head size
  float logit_cap = 0;                   // as in `Logits`

  ExpertsConfig experts{};  // in any family

  // Throws, naming the setting at fault, unless these settings describe a valid model.
  void validate() const;

  // True for all but GPT-2.
  bool is_llama_family() const { return arch != Architecture::gpt2; }
  bool has_qkv_bias() const;
  Heads attention_heads() const;
  int64_t mlp_units() const;
  bool has_experts_in(int64_t layer) const {
    return experts.count > 0 && (experts.layers.empty() || experts.layers[layer]);
  }
  int64_t layers_with_experts() const;
  int64_t expert_units() const { return experts.width.value_or(mlp_units()); }
  bool is_tied() const;
  // Returns a double, because the count is also needed for models that are far too large to build.
  double parameter_count() const;
  // Those of one block. If `active` is set, only the experts that a token takes are counted.
  double block_parameters(bool with_experts, bool active) const;
};

}  // namespace mantissa
