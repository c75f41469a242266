#pragma once

#include "inference/paged_model.h"
#include "inference/sequence.h"

namespace mantissa {

// A sequence that goes on after a pass of the model.
struct Advance {
  Sequence* sequence;
  int64_t first;              // the first slot that the pass filled
  std::vector<int32_t> rows;  // the pass's rows for that slot and those after it
  int64_t room;               // the most nodes that its draft may have
};

// Guesses how sequences go on. The model verifies every guess, so a drafter changes only the speed.
class Drafter {
 public:
  virtual ~Drafter() = default;

  // The layers of the model whose inputs it reads.
  virtual std::span<const int64_t> taps() const { return {}; }
  // Its own cache, if it has one. That uses the sequences' blocks, and each slot depends only on the tokens
  // up to it, so shared prefixes bring it along.
  virtual PagedCache* cache() { return nullptr; }
  // Sets each sequence's draft.
  virtual void draft(std::span<const Advance> advances, const ModelStates& states) = 0;
};

struct DrafterSetting {
  LanguageModel& model;
  DType compute;
  int64_t cache_tokens;
  int32_t block_tokens;
};

// Null if there is no speculation. Throws if the draft does not fit the model.
std::unique_ptr<Drafter> make_drafter(const Speculation& speculation, const DrafterSetting& setting);

}  // namespace mantissa
