#pragma once

// What saving, LoRA, compression and generation need from a model. `Transformer` implements these interfaces.

#include <memory>
#include <vector>

#include "autograd/loss.h"
#include "core/sequences.h"
#include "models/transformer_config.h"
#include "nn/kv_cache.h"
#include "nn/layers.h"
#include "nn/pipelined.h"

namespace mantissa {

// The residual stream as the pending sum `stream` + `branch`, so that the next norm can fuse the addition.
struct Residual {
  Var stream;
  Var branch{};  // may be undefined
};

// A linear layer, and what feeds it.
struct Projection {
  Linear* layer = nullptr;
  // The weight and optional bias whose rows scale the layer's input channels, so that smoothing can fold a
  // factor into them. They are null if no parameter does, as after a GELU.
  Parameter *source_weight = nullptr, *source_bias = nullptr;
  int64_t first_source_row = 0;
  // After attention, `sharing_heads` heads of `head_size` input channels each come from the same source rows.
  int64_t head_size = 1, sharing_heads = 1;
  int64_t score_rows = 0;   // how many of the first outputs are queries and keys, which feed a softmax
  float source_offset = 0;  // the channels are scaled by this plus the source weight
};

// The fixed format in which a packed folder keeps a layer's keys, after RoPE, and its values.
struct KvRounding {
  ElementFormat element;
  float key_scale, value_scale;
};

class DecoderLayer : public Module {
 public:
  using Module::Module;

  // `cos_sin` comes from the model's `embed`, and `cache` may be null.
  virtual Residual forward(const Residual& x, const Tensor& cos_sin, const Sequences& sequences,
                           LayerCache* cache) = 0;
  // The linear layers, in the order in which forward runs them.
  virtual std::vector<Projection> projections() = 0;

  std::optional<KvRounding> kv_rounding;
};

// A decoder-only language model.
class LanguageModel : public Module, public Pipelined {
 public:
  using Module::Module;

  struct Embedded {
    Residual x;
    Tensor turns;  // RoPE's cosines and sines, if any; with two kinds of layer, a table for each along a new
                   // first axis
  };

  // `tokens` is int32 [batch, tokens], and must be no longer than the context.
  Logits operator()(const Tensor& tokens) { return forward(tokens, {}, nullptr); }
  Logits operator()(const Tensor& tokens, const Sequences& sequences) {
    return forward(tokens, sequences, nullptr);
  }
  // Continues the cached sequences with `tokens`, and appends to `cache`. No gradient flows through a cache.
  Logits operator()(const Tensor& tokens, KvCache& cache) { return forward(tokens, {}, &cache); }

  virtual const TransformerConfig& config() const = 0;

  // The three stages of forward. `embed` returns the first layer's input. The tokens stand at `positions` if
  // that is defined, and otherwise start at `first_position`. `capacity` is the length that a cached sequence
  // may reach, by which longrope chooses its factors.
  virtual Embedded embed(const Tensor& tokens, int64_t first_position = 0, const Tensor& positions = {},
                         int64_t capacity = 0) = 0;
  // Only the `turns` of that, for a pipeline's later stages.
  virtual Tensor turns(const Tensor& tokens, const Tensor& positions) = 0;
  virtual std::vector<DecoderLayer*> layers() = 0;
  virtual Logits logits(const Residual& x) = 0;

  // The modules that `embed` reads.
  virtual std::vector<Module*> embeddings() = 0;
  // The modules that `logits` reads.
  virtual std::vector<Module*> outputs() = 0;
  // Null if the head is tied to the token embedding.
  virtual Linear* own_head() = 0;

  // Each block, the first with the embeddings, and then the outputs. A layer costs as much as the parameters
  // that multiply a token.
  std::vector<Layer> pipeline_layers() override;
  static std::vector<double> layer_costs(const TransformerConfig& config);

 private:
  Logits forward(const Tensor& tokens, const Sequences& sequences, KvCache* cache);
};

// Makes the model of the config's family. No weights are allocated yet.
std::unique_ptr<LanguageModel> make_language_model(const TransformerConfig& config);

}  // namespace mantissa
