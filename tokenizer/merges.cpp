#include "tokenizer/merges.h"

#include <queue>

#include "core/check.h"

namespace mantissa {
namespace {

uint64_t joined(uint32_t high, uint32_t low) { return uint64_t{high} << 32 | low; }

constexpr int32_t kNone = -1;

struct Symbol {
  int32_t id;  // `kNone` once the symbol has been merged into its left neighbour
  int32_t before, after;
};

}  // namespace

void Merges::add(int32_t left, int32_t right, int32_t merged) {
  by_pair_[joined(left, right)] = {static_cast<uint32_t>(pairs.size()), merged};
  pairs.emplace_back(left, right);
}

const Merges::Merge* Merges::find(int32_t left, int32_t right) const {
  const auto found = by_pair_.find(joined(left, right));
  return found == by_pair_.end() ? nullptr : &found->second;
}

void Merges::apply(std::vector<int32_t>& ids, size_t first) const {
  require(ids.size() - first < INT32_MAX, "a word of {} tokens is over the limit of {}", ids.size() - first,
          INT32_MAX);
  const auto end = static_cast<int32_t>(ids.size() - first);
  std::vector<Symbol> symbols(end);
  for (int32_t place = 0; place < end; ++place) symbols[place] = {ids[first + place], place - 1, place + 1};
  ids.resize(first);
  const auto merge_at = [&](int32_t place) {
    return place >= 0 && symbols[place].after < end
               ? find(symbols[place].id, symbols[symbols[place].after].id)
               : nullptr;
  };
  // Candidate merges, ordered by rank and then by position. An entry is stale, and is skipped, if the pair at
  // its position has changed to one without that rank.
  std::priority_queue<uint64_t, std::vector<uint64_t>, std::greater<>> queue;
  const auto offer = [&](int32_t place) {
    if (const Merge* merge = merge_at(place)) queue.push(joined(merge->rank, place));
  };
  for (int32_t place = 0; place < end; ++place) offer(place);
  while (!queue.empty()) {
    const uint64_t entry = queue.top();
    queue.pop();
    const auto place = static_cast<int32_t>(entry);
    const Merge* merge = merge_at(place);
    if (merge == nullptr || merge->rank != entry >> 32) continue;
    Symbol& left = symbols[place];
    symbols[left.after].id = kNone;
    left = {merge->merged, left.before, symbols[left.after].after};
    if (left.after < end) symbols[left.after].before = place;
    offer(left.before);
    offer(place);
  }
  for (int32_t place = 0; place < end; place = symbols[place].after) ids.push_back(symbols[place].id);
}

}  // namespace mantissa
