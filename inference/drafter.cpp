#include "inference/drafter.h"

#include <algorithm>

#include "autograd/ops.h"
#include "core/check.h"
#include "inference/draft_search.h"
#include "kernels/embedding.h"
#include "models/draft_folder.h"

namespace mantissa {
namespace {

// Proposes what followed the longest earlier match of the newest tokens, and more of it after a longer match.
class LookupDrafter final : public Drafter {
 public:
  void draft(std::span<const Advance> advances, const ModelStates& /*states*/) override {
    constexpr int64_t kLongestMatch = Speculation::kMostTokens + 1;
    for (const Advance& advance : advances) {
      const std::vector<int32_t>& text = advance.sequence->tokens;
      const int64_t size = std::ssize(text);
      int64_t longest = 0, after = 0;
      for (int64_t end = size - 1; advance.room > 0 && end > longest && longest < kLongestMatch; --end) {
        int64_t length = 0;
        while (length < std::min(end, kLongestMatch) && text[end - 1 - length] == text[size - 1 - length])
          ++length;
        if (length > longest) std::tie(longest, after) = std::pair(length, end);
      }
      for (int32_t node = 0; node < std::min(advance.room, longest - 1); ++node)
        advance.sequence->draft.push_back({text[after + node % (size - after)], node - 1, node + 1});
    }
  }
};

// Each of its heads guesses one depth, whatever the tokens before that are.
class MedusaDrafter final : public Drafter {
 public:
  explicit MedusaDrafter(std::unique_ptr<DraftHead> head) : head_(std::move(head)) {}

  void draft(std::span<const Advance> advances, const ModelStates& states) override {
    std::vector<const Advance*> drafting;
    std::vector<int32_t> rows;
    for (const Advance& advance : advances) {
      if (advance.room == 0) continue;
      drafting.push_back(&advance);
      rows.push_back(advance.rows.back());
    }
    if (rows.empty()) return;
    const Tensor state = rows_of(states.features, rows);
    auto& medusa = dynamic_cast<MedusaHead&>(*head_);
    std::vector<std::vector<Guesses>> by_depth;
    // A head runs only once some tree reaches its depth.
    const auto guesses = [&](size_t sequence, int32_t depth) -> const Guesses& {
      if (depth == std::ssize(by_depth)) {
        std::vector<kernels::Draw> draws(drafting.size());
        std::ranges::transform(drafting, draws.begin(),
                               [&](const Advance* advance) { return advance->sequence->draw(depth); });
        const Logits logits = medusa.logits(state, depth);
        by_depth.push_back(
            guesses_from(logits_of(logits, logits.hidden.value()), draws, head_->config.vocabulary));
      }
      return by_depth[depth][sequence];
    };
    for (size_t index = 0; index < drafting.size(); ++index) {
      DraftSearch search(drafting[index]->room);
      for (std::vector<int32_t> next{DraftNode::kRoot}; !next.empty(); next = search.take_frontier(1, 0.1F)) {
        const int32_t depth = next[0] == DraftNode::kRoot ? 0 : search[next[0]].depth;
        if (depth < head_->config.depth) search.add_children(next[0], guesses(index, depth));
      }
      drafting[index]->sequence->draft = search.best();
    }
  }

 private:
  std::unique_ptr<DraftHead> head_;
};

// A drafter with attention, which expands a tree a level at a time. It first catches up with the tokens that
// were accepted, and then puts the nodes that it expands into the slots after those.
class StepwiseDrafter : public Drafter {
 public:
  PagedCache* cache() override { return &cache_; }

  void draft(std::span<const Advance> advances, const ModelStates& states) override {
    std::vector<Growth> growths;
    Round round(cache_.format());
    for (const Advance& advance : advances) catch_up(advance, round, growths);
    if (round.pass.size() == 0) return;
    Tensor inputs = first_inputs(states, round.inputs);
    for (Tensor kept;; inputs = kept.defined() ? rows_of(kept, round.inputs) : Tensor()) {
      round.pass.seal(device_);
      const Outputs outputs = forward(round.pass, inputs, round.wanted, states);
      if (round.wanted.empty()) break;
      const int64_t first_state = kept.defined() ? kept.rows() : 0;
      kept = kept.defined() ? concatenate({kept, outputs.states}, 0).value() : outputs.states;
      for (size_t index = 0;
           const Guesses& guesses : guesses_from(outputs.logits, round.draws, vocabulary_)) {
        const auto [growth, node] = round.nodes[index];
        growths[growth].search.add_children(node, guesses);
        growths[growth].expanded[node].state = static_cast<int32_t>(first_state + index++);
      }
      round = Round(cache_.format());
      for (size_t index = 0; index < growths.size(); ++index) expand(growths[index], index, round);
      if (round.pass.size() == 0) break;
    }
    for (const Growth& growth : growths) growth.sequence->draft = growth.search.best();
  }

 protected:
  struct Outputs {
    Tensor logits, states;  // the states are optional
  };

  // Slots before `first_slot` stay empty.
  StepwiseDrafter(const DrafterSetting& setting, int64_t context, int32_t first_slot,
                  std::vector<int32_t> vocabulary)
      : cache_(cache_format_named("auto"), setting.cache_tokens / kernels::kBlockTokens, 0),
        device_(device_of(setting.model)),
        block_tokens_(setting.block_tokens),
        first_slot_(first_slot),
        context_(context),
        vocabulary_(std::move(vocabulary)) {}

  // What the tokens read besides themselves, from these rows of the model's pass. It may be undefined.
  virtual Tensor first_inputs(const ModelStates& /*states*/, const std::vector<int32_t>& /*rows*/) {
    return {};
  }
  // Returns the outputs of the `wanted` rows. A token's children read its state as their input.
  virtual Outputs forward(const TokenPass& pass, const Tensor& inputs, const std::vector<int32_t>& wanted,
                          const ModelStates& states) = 0;

  PagedCache cache_;

 private:
  // A pass costs too much for a node that will seldom be reached.
  static constexpr float kWorthExpanding = 0.25F;
  static constexpr int64_t kBeam = 3;

  struct Growth {
    struct Expanded {
      uint64_t branch = 0;
      int32_t state = 0;
    };

    Sequence* sequence;
    DraftSearch search;
    int64_t slots;  // for nodes
    std::map<int32_t, Expanded> expanded{{DraftNode::kRoot, {}}};
  };

  struct Round {
    explicit Round(const CacheFormat& format) : pass(format) {}

    TokenPass pass;
    std::vector<int32_t> inputs, wanted;
    std::vector<std::pair<size_t, int32_t>> nodes;  // for each wanted row, its growth and its node
    std::vector<kernels::Draw> draws;
  };

  void begin(const Sequence& sequence, Round& round) const {
    round.pass.paged.begin_sequence(sequence.blocks, block_tokens_, 0);
    round.pass.capacity = std::max(round.pass.capacity, std::min(sequence.capacity, context_));
  }

  void catch_up(const Advance& advance, Round& round, std::vector<Growth>& growths) const {
    Sequence& sequence = *advance.sequence;
    const int64_t first =
        std::max<int64_t>(std::exchange(sequence.draft_computed, sequence.computed + 1), first_slot_);
    const int64_t end = std::min(sequence.draft_computed, context_);
    if (first >= end) return;
    begin(sequence, round);
    for (int64_t slot = first; slot < end; ++slot) {
      round.pass.add(sequence.tokens[slot], slot + 1, 0, first_slot_);
      if (first_slot_ > 0) round.inputs.push_back(advance.rows[slot - 1 - advance.first]);
    }
    if (advance.room == 0 || end < sequence.known()) return;
    round.wanted.push_back(round.pass.size() - 1);
    round.nodes.emplace_back(growths.size(), DraftNode::kRoot);
    round.draws.push_back(sequence.draw(0));
    growths.push_back({&sequence, DraftSearch(advance.room), std::min(advance.room, context_ - end)});
  }

  void expand(Growth& growth, size_t index, Round& round) const {
    const int64_t used = std::ssize(growth.expanded) - 1;
    const std::vector<int32_t> frontier =
        growth.search.take_frontier(std::min(kBeam, growth.slots - used), kWorthExpanding);
    if (!frontier.empty()) begin(*growth.sequence, round);
    for (int64_t slot = used; const int32_t number : frontier) {
      const DraftNode& node = growth.search[number];
      const Growth::Expanded parent = growth.expanded.at(node.parent);
      round.wanted.push_back(round.pass.size());
      round.pass.add(node.token, growth.sequence->known(),
                     growth.expanded[number].branch = parent.branch | uint64_t{1} << slot++, first_slot_);
      round.inputs.push_back(parent.state);
      round.nodes.emplace_back(index, number);
      round.draws.push_back(growth.sequence->draw(node.depth));
    }
  }

  Device device_;
  int32_t block_tokens_, first_slot_;
  int64_t context_;
  std::vector<int32_t> vocabulary_;
};

class ModelDrafter final : public StepwiseDrafter {
 public:
  ModelDrafter(LanguageModel& draft, const DrafterSetting& setting)
      : StepwiseDrafter(setting, draft.config().context, 0, {}), draft_(draft) {}

 private:
  Outputs forward(const TokenPass& pass, const Tensor& /*inputs*/, const std::vector<int32_t>& wanted,
                  const ModelStates& /*states*/) override {
    const ModelStates own = forward_paged(draft_, cache_, pass);
    return {wanted.empty() ? Tensor() : logits_of(own.logits, rows_of(own.features, wanted)), {}};
  }

  LanguageModel& draft_;
};

// A slot holds its own token with the model's state at the token before, so the first slot is empty.
class EagleDrafter final : public StepwiseDrafter {
 public:
  EagleDrafter(std::unique_ptr<DraftHead> head, const DrafterSetting& setting)
      : StepwiseDrafter(setting, head->config.block.context, 1, head->config.vocabulary),
        head_(std::move(head)),
        model_(setting.model) {}

  std::span<const int64_t> taps() const override { return head_->config.taps; }

 private:
  EagleHead& eagle() { return dynamic_cast<EagleHead&>(*head_); }

  Tensor first_inputs(const ModelStates& states, const std::vector<int32_t>& rows) override {
    return eagle().first_state(rows_of(states.features, rows)).value();
  }

  Outputs forward(const TokenPass& pass, const Tensor& inputs, const std::vector<int32_t>& wanted,
                  const ModelStates& states) override {
    const Tensor turns = kernels::embed(eagle().turns(pass.capacity, inputs.device()), pass.position_ids);
    const Var state = eagle().next_state(eagle().embedded(model_, pass.token_ids),
                                         inputs.reshape({pass.size(), 1, inputs.columns()}), turns,
                                         [&](const Var& qkv, const Heads& heads) {
                                           return Var(cache_.layer(0, pass.paged).attend(qkv.value(), heads));
                                         });
    if (wanted.empty()) return {};
    const Tensor own = rows_of(state.value(), wanted);
    const Logits logits = eagle().logits(own, states.logits);
    return {logits_of(logits, logits.hidden.value()), own};
  }

  std::unique_ptr<DraftHead> head_;
  LanguageModel& model_;
};

}  // namespace

std::unique_ptr<Drafter> make_drafter(const Speculation& speculation, const DrafterSetting& setting) {
  const TransformerConfig& config = setting.model.config();
  const Device device = device_of(setting.model);
  if (speculation.lookup) return std::make_unique<LookupDrafter>();
  if (LanguageModel* draft = speculation.model) {
    require(draft->config().vocab == config.vocab,
            "the draft has a vocabulary of {}, but the model has {}; both need the same tokens",
            draft->config().vocab, config.vocab);
    require(device_of(*draft) == device, "the draft is on the {}, but the model is on the {}",
            device_of(*draft), device);
    return std::make_unique<ModelDrafter>(*draft, setting);
  }
  if (speculation.head.empty()) return nullptr;
  std::unique_ptr<DraftHead> head = load_draft_head(speculation.head, config);
  head->freeze();
  head->initialize(1, device, setting.compute);
  if (head->config.kind == DraftKind::medusa) return std::make_unique<MedusaDrafter>(std::move(head));
  return std::make_unique<EagleDrafter>(std::move(head), setting);
}

}  // namespace mantissa
