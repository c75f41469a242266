#include "workflows/draft_training.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "autograd/ops.h"
#include "data/packing.h"
#include "kernels/embedding.h"

namespace mantissa {
namespace {

constexpr const char *kGiven = "draft inputs", *kGuessed = "draft targets", *kPlaces = "draft places";
// Each step's loss has this share of the weight of the step before.
constexpr float kDecay = 0.8F;

// One step's [batch, tokens] of an extra of [batch, steps, tokens].
Tensor of_step(const Batch& batch, const char* name, int64_t step) {
  return slice(batch.extras.at(name), 1, step, 1).value().reshape(batch.inputs.shape());
}

// Moves [batch, tokens, width] towards the start. What wraps around to the end is never a target.
Var shifted(const Var& x, int64_t ahead) {
  const int64_t tokens = x.shape()[1];
  if (ahead >= tokens) return x;
  return concatenate({slice(x, 1, ahead, tokens - ahead), slice(x, 1, 0, ahead)}, 1);
}

// EAGLE-3's training-time test. In step j, the query of token t sees step 0's keys up to t, and only key t of
// each later step, as it would when it drafts.
class UnrolledAttention {
 public:
  explicit UnrolledAttention(const Batch& batch)
      : places_(batch.extras.at(kPlaces)), starts_(sequences_of(batch).document_starts) {}

  Var operator()(const Var& qkv, const Heads& heads) {
    const int64_t batch = qkv.shape()[0], tokens = qkv.shape()[1], group = heads.queries / heads.keys;
    // To [batch, key heads, heads that share one, tokens, size].
    const auto by_head = [&](int64_t first, int64_t sharing) {
      const Var own = reshape(slice(qkv, -1, first, sharing * heads.key_columns()),
                              {batch, tokens, heads.keys * sharing, heads.size});
      return reshape(transpose(own, 1, 2), {batch, heads.keys, sharing, tokens, heads.size});
    };
    keys_.push_back(by_head(heads.query_columns(), 1));
    values_.push_back(by_head(heads.query_columns() + heads.key_columns(), 1));
    if (keys_.size() == 1) return attention(qkv, heads, AttentionOptions{.document_starts = starts_});

    const Var queries = by_head(0, group) / std::sqrt(static_cast<float>(heads.size));
    const Shape square{batch, heads.keys, group, tokens, tokens}, single = square.with(-1, 1);
    const auto grouped = [&](const Var& x) {
      return reshape(x, {batch, heads.keys, 1, group * tokens, x.shape()[-1]});
    };
    std::vector scores{to(reshape(matmul(grouped(queries), transpose(keys_[0])), square), DType::fp32) +
                       hidden_keys()};
    for (size_t step = 1; step < keys_.size(); ++step)
      scores.push_back(reshape(sum(queries * keys_[step], -1), single));
    const Var weights = softmax(concatenate(scores, -1));
    Var mixed = reshape(matmul(grouped(slice(weights, -1, 0, tokens)), values_[0]), queries.shape());
    for (int64_t step = 1; step < std::ssize(values_); ++step)
      mixed = mixed + slice(weights, -1, tokens + step - 1, 1) * values_[step];
    return reshape(transpose(reshape(mixed, {batch, heads.queries, tokens, heads.size}), 1, 2),
                   {batch, tokens, heads.query_columns()});
  }

 private:
  // To add to the scores: far below zero for a key of step 0 that the query does not see.
  const Var& hidden_keys() {
    if (hidden_.defined()) return hidden_;
    const Shape across{places_.rows(), 1, 1, 1, places_.columns()},
        down{places_.rows(), 1, 1, places_.columns(), 1};
    hidden_ = Var(places_.reshape(across)) > places_.reshape(down);
    if (starts_.defined()) hidden_ = hidden_ + (Var(places_.reshape(across)) < starts_.reshape(down));
    return hidden_ = hidden_ * -1e9F;
  }

  Tensor places_, starts_;
  Var hidden_;
  std::vector<Var> keys_, values_;
};

// Sums the steps' losses with falling weights, over the first step's count.
class StepLosses {
 public:
  void add(const Loss& loss) {
    sum_ = sum_.defined() ? sum_ + loss.sum() * (weight_ *= kDecay) : loss.sum();
    if (!count_.defined()) count_ = loss.count();
  }
  Loss total() const { return {sum_, count_}; }

 private:
  Var sum_;
  Tensor count_;
  float weight_ = 1;
};

// EAGLE trains on noisy states, since it will draft from its own imperfect ones. The noise has the variance
// of the published one, which is uniform within ±0.1 at 512 tokens. Like dropout, it is off in validation.
Var with_noise(const Var& state) {
  const float deviation = 0.1F / std::sqrt(3.0F) * std::min(512 / static_cast<float>(state.shape()[1]), 2.0F);
  return state + (dropout(state * 0 + 1, 0.5F) - 1) * deviation;
}

// The smooth L1 distance, as a mean over the width and a sum over the targets.
Var state_loss(const Var& state, const Var& wanted, const Tensor& targets) {
  const Var distance = abs(state - wanted);
  return sum(mean(where(distance < 1, distance * distance * 0.5F, distance - 0.5F), -1) *
             ne(targets, kIgnoredTarget));
}

}  // namespace

std::vector<int32_t> commonest_tokens(const TrainingSamples& samples, int64_t vocab, int64_t count) {
  constexpr int64_t kCountedTokens = 1 << 21;
  std::vector<int64_t> counts(vocab);
  for (int64_t sample = 0, seen = 0; seen < kCountedTokens && sample < samples.per_epoch();) {
    const Batch batch = samples.from_sample(sample);
    for (const int32_t token : batch.targets.ints()) {
      if (token != kIgnoredTarget) ++counts[token];
    }
    sample += batch.samples();
    seen += batch.targets.elements();
  }
  std::vector<int32_t> tokens(vocab);
  std::iota(tokens.begin(), tokens.end(), 0);
  std::ranges::stable_sort(tokens, std::greater(), [&](int32_t token) { return counts[token]; });
  tokens.resize(count);
  std::ranges::sort(tokens);
  return tokens;
}

DraftTraining::DraftTraining(const DraftConfig& config, const ModelFolder& model, Device device, DType dtype)
    : teacher_(model, device, dtype),
      head_(make_draft_head(config)),
      is_guessed_(config.block.vocab, config.vocabulary.empty()) {
  if (head_->output_weights().empty()) return;
  for (const int32_t token : config.vocabulary) is_guessed_[token] = true;
  Tensor rows = teacher_.model().outputs().back()->parameters()[0]->gathered().to(Device::cpu);
  if (!config.vocabulary.empty())
    rows = kernels::embed(rows, Tensor::from_ints({config.classes()}, config.vocabulary));
  for (Parameter* weight : head_->output_weights()) weight->assign(copy_of(rows));
  if (config.vocabulary.empty()) return;
  selected_rows_.emplace(&selection_, "head", rows.shape(), copy_of(rows)).freeze();
  selection_.initialize(1, device, dtype);
}

Batch DraftTraining::prepared(Batch batch) const {
  const int64_t steps = head_->config.depth, tokens = batch.inputs.columns();
  const Tensor given = batch.extras[kGiven] = Tensor::zeros({batch.samples(), steps, tokens}, DType::int32),
               guessed = batch.extras[kGuessed] = Tensor::empty(given.shape(), DType::int32),
               places = batch.extras[kPlaces] = Tensor::empty(batch.inputs.shape(), DType::int32);
  std::ranges::fill(guessed.ints(), kIgnoredTarget);
  const int32_t* starts = sequences_of(batch).document_starts.data<int32_t>();
  for (int64_t at = 0; at < batch.inputs.elements(); ++at) {
    const int64_t place = places.ints()[at] = static_cast<int32_t>(at % tokens);
    for (int64_t step = 0; step < std::min(steps, tokens - 1 - place); ++step) {
      const int64_t later = at + 1 + step, index = (at / tokens * steps + step) * tokens + place;
      const int32_t target = batch.targets.ints()[later];
      given.ints()[index] = batch.inputs.ints()[later];
      if (target != kIgnoredTarget && is_guessed_[target] &&
          (starts == nullptr || starts[later] == starts[at]))
        guessed.ints()[index] = 0;  // the divergence only asks whether it is a target
    }
  }
  return batch;
}

Logits DraftTraining::taught(const Logits& all, int64_t ahead) {
  return {shifted(all.hidden, ahead), selected_rows_ ? &*selected_rows_ : all.head, all.cap};
}

Loss DraftTraining::loss(const Batch& batch) {
  const ModelStates model = teacher_.states(batch, head_->config.taps);
  return head_->config.kind == DraftKind::medusa ? medusa_loss(batch, model) : eagle_loss(batch, model);
}

Loss DraftTraining::medusa_loss(const Batch& batch, const ModelStates& model) {
  StepLosses losses;
  for (int64_t head = 0; head < head_->config.depth; ++head) {
    losses.add(kl_divergence(dynamic_cast<MedusaHead&>(*head_).logits(model.features, head),
                             taught(model.logits, head + 1), of_step(batch, kGuessed, head)));
  }
  return losses.total();
}

Loss DraftTraining::eagle_loss(const Batch& batch, const ModelStates& model) {
  auto& eagle = dynamic_cast<EagleHead&>(*head_);
  const bool predicts_states = eagle.config.kind == DraftKind::eagle;
  const int64_t tokens = batch.inputs.columns();
  const Tensor turns = eagle.turns(tokens + eagle.config.depth, batch.inputs.device());
  Var state = eagle.first_state(model.features);
  if (predicts_states) state = with_noise(state);
  UnrolledAttention attend(batch);
  StepLosses losses;
  for (int64_t step = 0; step < eagle.config.depth; ++step) {
    state =
        eagle.next_state(teacher_.embedded(of_step(batch, kGiven, step)), state, turns.slice(step, tokens),
                         [&](const Var& qkv, const Heads& heads) { return attend(qkv, heads); });
    const Tensor targets = of_step(batch, kGuessed, step);
    const Logits wanted = taught(model.logits, step + 1);
    const Loss divergence = kl_divergence(eagle.logits(state, model.logits), wanted, targets);
    losses.add(predicts_states ? Loss(state_loss(state, wanted.hidden, targets) + divergence.sum() * 0.1F,
                                      divergence.count())
                               : divergence);
  }
  return losses.total();
}

}  // namespace mantissa
