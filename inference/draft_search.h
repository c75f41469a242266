#pragma once

#include "inference/sequence.h"

namespace mantissa {

// Likely next tokens, each with an estimate of the chance that the model picks it.
using Guesses = std::vector<std::pair<int32_t, float>>;

// The guesses of each row of a drafter's logits. `draws` say how the model will draw each of those tokens,
// and `vocabulary` gives the columns' tokens, unless it is empty.
std::vector<Guesses> guesses_from(const Tensor& logits, std::span<const kernels::Draw> draws,
                                  std::span<const int32_t> vocabulary);

// Grows a draft tree where it is likeliest to be accepted, as in EAGLE-2 (Li and others, 2024). A node's
// score is the product of the chances along its path.
class DraftSearch {
 public:
  explicit DraftSearch(int64_t room) : room_(room) {}

  const DraftNode& operator[](int32_t node) const { return nodes_[node].node; }
  void add_children(int32_t parent, const Guesses& guesses);
  // The nodes to expand next, each of which is returned once. There are at most `most`, with a score of at
  // least `least`.
  std::vector<int32_t> take_frontier(int64_t most, float least);
  // The best nodes, of which any prefix is a tree too.
  std::vector<DraftNode> best() const;

 private:
  struct Scored {
    DraftNode node;
    float score;
    bool is_expanded = false;
  };

  std::vector<int32_t> ranked() const;

  int64_t room_;
  std::vector<Scored> nodes_;
};

}  // namespace mantissa
