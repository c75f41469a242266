// GPT-2: LayerNorm, learned positions, and a bias on every layer.

#include <array>

#include "core/config_keys.h"
#include "core/named_table.h"
#include "models/family.h"

namespace mantissa {
namespace {

struct NamedActivation {
  std::string_view name;
  Activation activation;
};

// An activation with several names is written under the first one.
constexpr auto kActivations = std::to_array<NamedActivation>({{"gelu_new", Activation::gelu_tanh},
                                                              {"gelu_pytorch_tanh", Activation::gelu_tanh},
                                                              {"gelu_fast", Activation::gelu_tanh},
                                                              {"gelu_accurate", Activation::gelu_tanh},
                                                              {"gelu_python_tanh", Activation::gelu_tanh},
                                                              {"gelu", Activation::gelu},
                                                              {"gelu_python", Activation::gelu},
                                                              {"relu", Activation::relu},
                                                              {"silu", Activation::silu},
                                                              {"swish", Activation::silu}});

TransformerConfig read(ConfigKeys& keys) {
  TransformerConfig config{.arch = Architecture::gpt2};
  config.layers = keys.whole({"n_layer", "num_hidden_layers"}).value_or(12);
  config.heads = keys.whole({"n_head", "num_attention_heads"}).value_or(12);
  config.width = keys.whole({"n_embd", "hidden_size"}).value_or(768);
  config.context = keys.whole({"n_positions", "max_position_embeddings"}).value_or(1024);
  config.vocab = keys.whole({"vocab_size"}).value_or(50257);
  config.mlp_width = keys.whole({"n_inner"});
  config.norm_epsilon = static_cast<float>(keys.number({"layer_norm_epsilon"}).value_or(1e-5));
  config.activation =
      row_named(kActivations, keys.text({"activation_function"}).value_or("gelu_new"), "activation_function")
          .activation;
  keys.only("scale_attn_weights", true);
  keys.only("scale_attn_by_inverse_layer_idx", false);
  return config;
}

Json write(const TransformerConfig& config) {
  return {{"architectures", {"GPT2LMHeadModel"}},
          {"n_layer", config.layers},
          {"n_head", config.heads},
          {"n_embd", config.width},
          {"n_positions", config.context},
          {"n_inner", config.mlp_units()},
          {"layer_norm_epsilon", widened_as_decimal(config.norm_epsilon)},
          {"activation_function",
           std::ranges::find(kActivations, config.activation, &NamedActivation::activation)->name},
          {"embd_pdrop", widened_as_decimal(config.dropout)},
          {"resid_pdrop", widened_as_decimal(config.dropout)},
          {"attn_pdrop", 0.0}};
}

LayerSpec layer(const TransformerConfig& config, int64_t /*index*/) {
  using kernels::Unary;
  constexpr std::array kByActivation{Unary::gelu_tanh, Unary::gelu_erf, Unary::relu, Unary::silu};
  return {.norm = {NormOptions::Kind::layer, config.norm_epsilon},
          .rope = false,
          .qkv_bias = true,
          .attention_out_bias = true,
          .mlp_bias = true,
          .activation = {kByActivation.at(static_cast<size_t>(config.activation))}};
}

void validate(const TransformerConfig& config) {
  require(config.kv_heads.value_or(config.heads) == config.heads,
          "`kv_heads` needs `arch` llama; GPT-2 has no grouped queries");
  require(config.attention_heads().query_columns() == config.width,
          "GPT-2's head size is `width` over `heads`");
}

void require_gguf_fits(const TransformerConfig& config) {
  require(config.activation == Activation::gelu_tanh, "llama.cpp's GPT-2 has only the activation gelu_new");
}

}  // namespace

Family gpt2_family() {
  return {.name = "gpt2",
          .model_types = {"gpt2"},
          .learns_positions = true,
          .ties_head = true,
          .layer = layer,
          .validate = validate,
          .read_config = read,
          .write_config = write,
          .start_token = 50256,
          .end_token = 50256,
          .block_prefix = "transformer.h.",
          .stores_transposed = true,
          .modules = {{"token_embedding", {"transformer.wte"}, {"token_embd"}},
                      {"position_embedding", {"transformer.wpe"}, {"position_embd"}},
                      {"final_norm", {"transformer.ln_f"}, {"output_norm"}},
                      {"head", {"lm_head"}, {"output"}},
                      {"attention_norm", {"ln_1"}, {"attn_norm"}},
                      {"mlp_norm", {"ln_2"}, {"ffn_norm"}},
                      {"qkv", {"attn.c_attn"}, {"attn_qkv"}},
                      {"mlp_in", {"mlp.c_fc"}, {"ffn_up"}},
                      {"attention_out", {"attn.c_proj"}, {"attn_output"}},
                      {"mlp_out", {"mlp.c_proj"}, {"ffn_down"}}},
          .gguf = {.architecture = "gpt2", .require_fits = require_gguf_fits}};
}

}  // namespace mantissa
