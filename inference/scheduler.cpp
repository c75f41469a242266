#include "inference/scheduler.h"

#include <algorithm>
#include <numeric>
#include <utility>

namespace mantissa {

Scheduler::Scheduler(const Options& options)
    : options_(options), pool_(options.blocks), free_seats_(options.max_running) {
  std::iota(free_seats_.rbegin(), free_seats_.rend(), 0);
}

void Scheduler::cancel(int64_t number) {
  for (const auto* queue : {&running_, &waiting_}) {
    for (const auto& sequence : *queue) sequence->is_cancelled |= sequence->number == number;
  }
}

int64_t Scheduler::blocks_for(const Sequence& sequence, int64_t tokens) const {
  return ceil_div(std::min(tokens + options_.spare_slots, sequence.capacity), options_.block_tokens);
}

Scheduler::Plan Scheduler::next() {
  Plan plan;
  int64_t budget = options_.pass_tokens;
  const auto schedule = [&](Sequence& sequence) {
    const int64_t count = std::min(sequence.known() - sequence.computed, budget);
    plan.work.push_back({&sequence, sequence.computed, count});
    budget -= count;
  };
  const int64_t earlier_preemptions = preemptions_;
  for (size_t index = 0; index < running_.size() && budget > 0; ++index) {
    Sequence& sequence = *running_[index];
    const int64_t missing = blocks_for(sequence, sequence.known()) - std::ssize(sequence.blocks);
    for (; index < running_.size() && missing > pool_.available(); ++preemptions_) requeue(*running_.back());
    if (index == running_.size()) break;
    for (int64_t block = 0; block < missing; ++block) sequence.blocks.push_back(pool_.allocate());
    schedule(sequence);
  }
  for (const Work& work : plan.work) {
    std::vector<DraftNode>& draft = work.sequence->draft;
    draft.resize(std::min(std::ssize(draft), budget));
    budget -= std::ssize(draft);
  }
  while (preemptions_ == earlier_preemptions && budget > 0 && !waiting_.empty() &&
         admit(*waiting_.front(), plan)) {
    schedule(*running_.emplace_back(std::move(waiting_.front())));
    waiting_.pop_front();
  }
  return plan;
}

// Requests that arrive together often begin alike, and the later ones need not repeat the first one's work.
bool Scheduler::awaits_shared_block(const Sequence& sequence, int64_t matched) const {
  const int64_t end = matched + options_.block_tokens;
  return end < sequence.known() && std::ranges::any_of(running_, [&](const auto& other) {
           return other->computed < end && other->known() >= end &&
                  std::equal(sequence.tokens.begin(), sequence.tokens.begin() + end, other->tokens.begin());
         });
}

// A sequence gets the blocks for all its known tokens at once, or it would be pre-empted again and again.
bool Scheduler::admit(Sequence& sequence, Plan& plan) {
  if (free_seats_.empty() || (!running_.empty() && running_[0]->root != sequence.root)) return false;
  const int32_t size = options_.block_tokens;
  // The last token must be computed for its logits, and so must those that are still to be scored.
  const int64_t usable =
      !options_.shares_prefixes ? 0 : (sequence.scores_prompt() ? sequence.scored : sequence.known() - 1);
  BlockPool::Match match = pool_.match(sequence.root, std::span(sequence.tokens).first(usable));
  const int64_t hit = std::ssize(match.blocks) * size + match.shared_slots;
  if (usable == sequence.known() - 1 && awaits_shared_block(sequence, std::ssize(match.blocks) * size))
    return false;
  // A head needs the model's state at the last cached token, so that token is computed again, in a block of
  // its own.
  const int64_t computed = options_.drafter_caches ? std::max<int64_t>(hit - 1, 0) : hit;
  if (computed < std::ssize(match.blocks) * size) {
    match = pool_.match(sequence.root, std::span(sequence.tokens).first(computed));
    match.shared_slots = size;
    match.partial = pool_.match(sequence.root, std::span(sequence.tokens).first(hit)).blocks.back();
  }
  const int64_t missing = blocks_for(sequence, sequence.known()) - std::ssize(match.blocks);
  // Each running sequence keeps a block to grow into.
  if (missing + match.idle + std::ssize(running_) > pool_.available()) return false;

  sequence.blocks = match.blocks;
  sequence.shared_blocks = std::ssize(match.blocks);
  for (const int32_t block : sequence.blocks) pool_.use(block);
  for (int64_t block = 0; block < missing; ++block) sequence.blocks.push_back(pool_.allocate());
  // The source may just have been evicted, but nothing overwrites it before the copies are made, in order.
  if (match.shared_slots > 0)
    plan.copies.push_back({match.partial, sequence.blocks[match.blocks.size()], match.shared_slots});
  sequence.computed = computed;
  sequence.draft_computed = hit;
  sequence.seat = free_seats_.back();
  free_seats_.pop_back();
  if (std::exchange(sequence.has_started, true)) return true;
  prompt_tokens_ += sequence.prompt_length();
  cached_tokens_ += sequence.completion.cached_tokens = computed;
  return true;
}

void Scheduler::share_blocks(Sequence& sequence) {
  if (!options_.shares_prefixes) return;
  const int64_t size = options_.block_tokens;
  const int64_t filled =
      options_.drafter_caches ? std::min(sequence.computed, sequence.draft_computed) : sequence.computed;
  for (int64_t& index = sequence.shared_blocks; index < filled / size; ++index) {
    pool_.share(index == 0 ? sequence.root : sequence.blocks[index - 1],
                std::span(sequence.tokens).subspan(index * size, size), sequence.blocks[index]);
  }
}

void Scheduler::release(Sequence& sequence) {
  if (sequence.blocks.empty()) return;
  for (; !sequence.blocks.empty(); sequence.blocks.pop_back()) pool_.release(sequence.blocks.back());
  sequence.draft.clear();
  free_seats_.push_back(sequence.seat);
}

void Scheduler::requeue(Sequence& sequence) {
  const auto place =
      std::ranges::find_if(running_, [&](const auto& other) { return other.get() == &sequence; });
  release(sequence);
  waiting_.push_front(std::move(*place));
  running_.erase(place);
}

std::vector<std::unique_ptr<Sequence>> Scheduler::take_finished() {
  std::vector<std::unique_ptr<Sequence>> finished;
  for (auto* queue : {&running_, &waiting_}) {
    for (auto& sequence : *queue) {
      if (!sequence->is_finished && !sequence->is_cancelled) continue;
      if (!sequence->is_finished) sequence->completion.finish = FinishReason::cancelled;
      release(*sequence);
      finished.push_back(std::move(sequence));
    }
    std::erase(*queue, nullptr);
  }
  return finished;
}

InferenceStats Scheduler::completing(InferenceStats stats) const {
  stats.running = std::ssize(running_);
  stats.waiting = std::ssize(waiting_);
  stats.blocks = pool_.size();
  stats.free_blocks = pool_.free_blocks();
  stats.cached_blocks = pool_.idle_blocks();
  stats.preemptions = preemptions_;
  stats.prompt_tokens = prompt_tokens_;
  stats.cached_tokens = cached_tokens_;
  return stats;
}

}  // namespace mantissa
