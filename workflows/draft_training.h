#pragma once

// Trains a draft head towards a frozen model's own predictions.

#include "data/samples.h"
#include "models/draft_heads.h"
#include "workflows/teacher.h"

namespace mantissa {

// The `count` commonest tokens of the run's first samples, in ascending order.
std::vector<int32_t> commonest_tokens(const TrainingSamples& samples, int64_t vocab, int64_t count);

class DraftTraining : NonCopyable {
 public:
  DraftTraining(const DraftConfig& config, const ModelFolder& model, Device device, DType dtype);

  DraftHead& head() { return *head_; }
  // Adds what `loss` reads: for each step of the draft, the tokens that it is given and those that it
  // guesses.
  Batch prepared(Batch batch) const;
  Loss loss(const Batch& batch);

 private:
  // The model's logits for the head's vocabulary, `ahead` tokens later in each sequence.
  Logits taught(const Logits& all, int64_t ahead);
  Loss medusa_loss(const Batch& batch, const ModelStates& model);
  Loss eagle_loss(const Batch& batch, const ModelStates& model);

  Teacher teacher_;
  std::unique_ptr<DraftHead> head_;
  std::vector<bool> is_guessed_;  // by token
  Module selection_;
  std::optional<Parameter> selected_rows_;  // of the model's head, if the draft has a smaller vocabulary
};

}  // namespace mantissa
