#pragma once

#include <cstddef>
#include <cstdint>
#include <unordered_map>
#include <vector>

namespace mantissa {

// BPE's merge rules: which pairs of adjacent tokens merge into which token, and in what order.
class Merges {
 public:
  // Adds a rule. Rules that are added earlier have a lower rank, and apply first.
  void add(int32_t left, int32_t right, int32_t merged);
  // Merges the tokens of `ids` from the index `first` on, in O(n log n) time.
  void apply(std::vector<int32_t>& ids, size_t first) const;

  std::vector<std::pair<int32_t, int32_t>> pairs;  // the merged pairs, in order of rank

 private:
  struct Merge {
    uint32_t rank;
    int32_t merged;
  };

  const Merge* find(int32_t left, int32_t right) const;

  std::unordered_map<uint64_t, Merge> by_pair_;
};

}  // namespace mantissa
