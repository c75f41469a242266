#pragma once

#include <array>
#include <deque>

#include "models/language_model.h"

namespace mantissa {

struct LayerSpec;
enum class RopeVariant : uint8_t;

// The part of a block that is the same whatever its MLP: attention, and the norms.
class AttentionBlock : public DecoderLayer {
 public:
  Residual forward(const Residual& x, const Tensor& cos_sin, const Sequences& sequences,
                   LayerCache* cache) override;
  std::vector<Projection> projections() override;

  Norm attention_norm;
  Linear qkv;  // queries, keys and values in one GEMM
  Linear attention_out;
  Norm mlp_norm;
  std::optional<Norm> query_norm, key_norm;              // on each head, in Qwen3 and Gemma 3
  std::optional<Norm> attention_out_norm, mlp_out_norm;  // on each branch's output, in Gemma 3

 protected:
  AttentionBlock(Module* parent, std::string_view name, const TransformerConfig& config, int64_t index);

  // Declares the optional norms, which come after the MLP's parameters.
  void add_optional_norms();
  // Adds the pending branch and runs the MLP on its norm. Returns that sum and the MLP's result.
  virtual Residual feed_forward(Residual x) = 0;

  const LayerSpec& spec() const { return *spec_; }

 private:
  AttentionBlock(Module* parent, std::string_view name, const TransformerConfig& config,
                 const LayerSpec& spec);

  Var attend(Var projected, const Tensor& cos_sin, const Sequences& sequences, LayerCache* cache);

  TransformerConfig config_;
  std::shared_ptr<const LayerSpec> spec_;
};

// Attention and an MLP, each after a norm and added to the residual stream.
class Block : public AttentionBlock {
 public:
  // `index` is the block's place in its model, since a family's layers may differ.
  Block(Module* parent, std::string_view name, const TransformerConfig& config, int64_t index = 0);

  // `cos_sin` holds RoPE's cosines and sines, if the family uses RoPE.
  Residual operator()(const Residual& x, const Tensor& cos_sin, LayerCache* cache = nullptr) {
    return forward(x, cos_sin, {}, cache);
  }
  // The four linear layers, in the order in which forward runs them.
  std::array<Linear*, 4> linears() { return {&qkv, &attention_out, &mlp_in, &mlp_out}; }

  std::vector<Projection> projections() override;

  Linear mlp_in;  // in a gated MLP, the gate projection's rows and then the up projection's
  Linear mlp_out;

 private:
  Residual feed_forward(Residual x) override;
};

// The language model of every built-in family.
class Transformer : public LanguageModel {
 public:
  explicit Transformer(const TransformerConfig& config = {}) : Transformer(nullptr, "", config) {}
  Transformer(Module* parent, std::string_view name, const TransformerConfig& config);

  const TransformerConfig& config() const override { return config_; }
  Embedded embed(const Tensor& tokens, int64_t first_position = 0, const Tensor& positions = {},
                 int64_t capacity = 0) override;
  Tensor turns(const Tensor& tokens, const Tensor& positions) override;
  std::vector<DecoderLayer*> layers() override { return layers_; }
  Logits logits(const Residual& x) override;
  std::vector<Module*> embeddings() override;
  std::vector<Module*> outputs() override;
  Linear* own_head() override { return head ? &*head : nullptr; }

  Embedding token_embedding;
  std::optional<Embedding> position_embedding;
  std::deque<Block> blocks;  // without those that have experts
  std::optional<Norm> final_norm;
  std::optional<Linear> head;  // absent when tied to the token embedding

 private:
  // The rows of that table of `per_position_` from `first`.
  Tensor per_position(RopeVariant variant, int64_t first, int64_t count, Device device);
  // The tokens' rows of those tables.
  Tensor at_positions(const Tensor& tokens, int64_t first_position, const Tensor& positions,
                      int64_t capacity);

  TransformerConfig config_;
  std::vector<std::unique_ptr<DecoderLayer>> blocks_with_experts_;
  std::vector<DecoderLayer*> layers_;
  // A table for each variant of RoPE, or else the position ids, grown to cover the longest sequence so far.
  std::array<Tensor, 3> per_position_;
};

}  // namespace mantissa
