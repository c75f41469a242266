#pragma once
// The parts of Llama that its relatives share.

#include "core/function_ref.h"
#include "models/families/rope_keys.h"
#include "models/family.h"

namespace mantissa {

// The values that `transformers` assumes for absent keys.
struct LlamaDefaults {
  int64_t vocab = 32000, width = 4096, mlp_width = 11008, layers = 32, heads = 32;
  std::optional<int64_t> kv_heads{}, head_size{};
  int64_t context = 2048;
  double norm_epsilon = 1e-6;
  std::optional<int64_t> padding_token{};
  RopeDefaults rope{};
  // Where a family cannot choose its biases, `transformers` ignores these keys.
  bool reads_attention_bias = false, reads_mlp_bias = false;
};

TransformerConfig read_llama_config(ConfigKeys& keys, Architecture arch, const LlamaDefaults& defaults);
// Leaves out the biases and the window, which only some relatives have.
Json write_llama_config(const TransformerConfig& config, const char* class_name);

// Llama's layer, with the config's window if the layer slides. `slides_by_default` decides that, unless the
// config lists the layers.
LayerSpec llama_layer(const TransformerConfig& config, int64_t index, bool slides_by_default = true);
// Also refuses the biases that the family cannot choose.
void validate_llama(const TransformerConfig& config, bool has_attention_bias, bool has_mlp_bias);

// Sets the config's sliding layers from layer_types or, without that key, from `otherwise`. Its window must
// be known.
void read_layer_types(ConfigKeys& keys, FunctionRef<bool(int64_t)> otherwise, TransformerConfig& config);
// The keys sliding_window and layer_types.
Json write_layer_types(const TransformerConfig& config);

// Qwen's window is switched on by use_sliding_window, and begins at the layer max_window_layers.
void read_qwen_window(ConfigKeys& keys, TransformerConfig& config);
Json write_qwen_window(const TransformerConfig& config);

// Throws if the model has something that only llama.cpp's own Llama has: biases by choice, or a factor for
// each of RoPE's frequencies.
void require_plain_for_gguf(const TransformerConfig& config);

}  // namespace mantissa
