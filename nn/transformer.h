#pragma once

#include <deque>

#include "autograd/loss.h"
#include "nn/layers.h"
#include "nn/transformer_config.h"

namespace mantissa {

// The sum `stream` + `branch`, not yet taken, so that the next norm can take it in its own pass.
struct Residual {
  Var stream;
  Var branch{};  // optional
};

// Attention and an MLP, each after a norm and added to the FP32 residual stream.
class Block : public Module {
 public:
  Block(Module* parent, std::string_view name, const TransformerConfig& config);

  // `turns` are RoPE's, for Llama.
  Residual operator()(const Residual& x, const Tensor& turns);

  Norm attention_norm;
  Linear qkv;  // queries, keys and values in one GEMM
  Linear attention_out;
  Norm mlp_norm;
  Linear mlp_in;  // for Llama, the gates and then the ups
  Linear mlp_out;

 private:
  TransformerConfig config_;
};

// A decoder-only language model: GPT-2 or Llama.
class Transformer : public Module {
 public:
  explicit Transformer(const TransformerConfig& config = {}) : Transformer(nullptr, "", config) {}
  Transformer(Module* parent, std::string_view name, const TransformerConfig& config);

  const TransformerConfig& config() const { return config_; }

  // From int32 [batch, tokens], with no more tokens than the context.
  Logits operator()(const Tensor& tokens);

  Embedding token_embedding;
  std::optional<Embedding> position_embedding;
  std::deque<Block> blocks;
  std::optional<Norm> final_norm;
  std::optional<Linear> head;  // absent when tied to the token embedding

 private:
  TransformerConfig config_;
  Tensor per_position_;  // Llama's turns or GPT-2's position ids, grown to the longest sequence so far
};

}  // namespace mantissa
