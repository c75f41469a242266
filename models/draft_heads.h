#pragma once

// Small networks that guess a frozen model's next tokens from its own states: Medusa (Cai and others, 2024),
// EAGLE and EAGLE-3 (Li and others, 2024 and 2025).

#include <deque>

#include "core/function_ref.h"
#include "models/language_model.h"

namespace mantissa {

enum class DraftKind : uint8_t { medusa, eagle, eagle3 };

DraftKind draft_kind_named(std::string_view name);
std::string_view name_of(DraftKind kind);

struct DraftConfig {
  static constexpr int64_t kMostDepth = 16;

  // The usual head of this kind for a model.
  static DraftConfig for_model(DraftKind kind, const TransformerConfig& model);

  int64_t classes() const { return vocabulary.empty() ? block.vocab : std::ssize(vocabulary); }

  DraftKind kind;
  // A Llama of one layer with the model's width and vocabulary. Medusa uses only those two sizes.
  TransformerConfig block;
  int64_t depth = 1;                  // Medusa's heads, or the steps that EAGLE's training unrolls
  int64_t medusa_layers = 1;          // in each head
  bool has_bias = false;              // in Medusa's layers, or in EAGLE's `fc`
  bool has_embedding = false;         // EAGLE's own, in place of the model's
  std::vector<int64_t> taps{};        // EAGLE-3 reads the streams that enter these of the model's layers
  std::vector<int32_t> vocabulary{};  // the tokens that it can guess; if empty, all
};

class DraftHead : public Module {
 public:
  // A range of a parameter's rows, under the name that vLLM and SGLang give it.
  struct StoredPart {
    std::string name;
    Parameter* parameter;
    int64_t first, rows;
  };

  explicit DraftHead(DraftConfig own) : config(std::move(own)) {}

  virtual std::vector<StoredPart> stored_parts() = 0;
  // Its own matrices from a state to logits.
  virtual std::vector<Parameter*> output_weights() = 0;

  const DraftConfig config;
};

std::unique_ptr<DraftHead> make_draft_head(const DraftConfig& config);

class MedusaHead final : public DraftHead {
 public:
  explicit MedusaHead(const DraftConfig& own);

  // From the model's final state at token t, head 0 guesses token t + 2, and each later head the token after.
  Logits logits(Var state, int64_t head);

  std::vector<StoredPart> stored_parts() override;
  std::vector<Parameter*> output_weights() override;

 private:
  std::deque<Linear> layers_, outputs_;
};

class EagleHead final : public DraftHead {
 public:
  using Attend = FunctionRef<Var(const Var& qkv, const Heads& heads)>;

  explicit EagleHead(const DraftConfig& own);

  Var embedded(LanguageModel& model, const Tensor& tokens);
  // The state at a token, from the model's `features` there.
  Var first_state(const Var& features);
  // The state at a token, from its embedding and the state at the token before. `turns` is as for `rope`.
  Var next_state(const Var& embedded, const Var& state, const Tensor& turns, Attend attend);
  // The guess at the token after that state's. EAGLE uses the head of the model's own logits.
  Logits logits(const Var& state, const Logits& of_model);
  // RoPE's table for at least so many positions.
  const Tensor& turns(int64_t positions, Device device);

  std::vector<StoredPart> stored_parts() override;
  std::vector<Parameter*> output_weights() override;

 private:
  Linear fc_, qkv_, attention_out_;
  Norm mlp_norm_;
  Linear mlp_in_, mlp_out_;
  std::optional<Embedding> embedding_;
  // Only EAGLE-3 has these.
  std::optional<Norm> embedding_norm_, state_norm_, final_norm_;
  std::optional<Linear> head_;
  Tensor turns_;
};

// The rows of the model's token embedding.
Var embedded_by(LanguageModel& model, const Tensor& tokens);

}  // namespace mantissa
