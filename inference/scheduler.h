#pragma once

#include <deque>

#include "inference/block_pool.h"
#include "inference/sequence.h"
#include "nn/paged_cache.h"

namespace mantissa {

// Decides what each pass computes. There are no phases: a pass spends its tokens on what the running
// sequences have not computed yet, oldest first, and then on admitting waiting ones in order.
class Scheduler {
 public:
  struct Options {
    int64_t blocks, max_running, pass_tokens;
    int32_t block_tokens;
    bool shares_prefixes;
    int64_t spare_slots;  // beyond a pass's known tokens, for drafts
    bool drafter_caches;
  };

  // `count` known tokens from `first` on, and then the sequence's draft.
  struct Work {
    Sequence* sequence;
    int64_t first, count;

    bool samples() const { return first + count == sequence->known(); }
  };

  struct Plan {
    std::vector<Work> work;
    // Copy-on-write: the first `slots` of one block go to another, before the pass.
    struct Copy {
      int32_t from, to, slots;
    };
    std::vector<Copy> copies;
  };

  explicit Scheduler(const Options& options);

  void add(std::unique_ptr<Sequence> sequence) { waiting_.push_back(std::move(sequence)); }
  void cancel(int64_t number);
  Plan next();
  // After a pass, shares the blocks that it has filled.
  void share_blocks(Sequence& sequence);
  // Frees a running sequence's blocks, and puts it first in the queue.
  void requeue(Sequence& sequence);
  // Removes and returns the sequences that have finished or were cancelled.
  std::vector<std::unique_ptr<Sequence>> take_finished();

  bool is_idle() const { return running_.empty() && waiting_.empty(); }
  // Fills in the fields that concern queues and blocks.
  InferenceStats completing(InferenceStats stats) const;

 private:
  int64_t blocks_for(const Sequence& sequence, int64_t tokens) const;
  bool admit(Sequence& sequence, Plan& plan);
  bool awaits_shared_block(const Sequence& sequence, int64_t matched) const;
  void release(Sequence& sequence);

  Options options_;
  BlockPool pool_;
  std::deque<std::unique_ptr<Sequence>> waiting_, running_;
  std::vector<int32_t> free_seats_;
  int64_t preemptions_ = 0, prompt_tokens_ = 0, cached_tokens_ = 0;
};

}  // namespace mantissa
