#pragma once

#include "inference/engine.h"
#include "kernels/sampling.h"

namespace mantissa {

// A guess at a later token. In a list of them, a parent comes before its children.
struct DraftNode {
  static constexpr int32_t kRoot = -1;  // the sequence's newest token

  int32_t token;
  int32_t parent;
  int32_t depth;  // 1 for a child of the root
};

// A request inside the engine. The token at index i has its keys and values in slot i.
struct Sequence {
  int64_t known() const { return std::ssize(tokens); }
  int64_t prompt_length() const { return std::ssize(request.prompt); }
  bool scores_prompt() const {
    return request.logprobs && request.on_prompt_token && scored + 1 < prompt_length();
  }
  // How the token is drawn that comes `ahead` places after the next one.
  kernels::Draw draw(int64_t ahead) const;

  int64_t number;
  InferenceRequest request;
  std::vector<int32_t> tokens;  // the prompt and the answer so far, less any that have slid out
  int64_t capacity;             // the most slots that it can need
  int32_t root;                 // of its prefix tree; sequences with different roots cannot share a pass

  std::vector<int32_t> blocks{};
  int64_t shared_blocks = 0;  // how many of the first are in the prefix tree
  int32_t seat = 0;
  int64_t computed = 0;        // slots that are filled
  int64_t draft_computed = 0;  // the same in the drafter's cache, if it has one
  int64_t scored = 0;          // prompt tokens whose log-probabilities were reported
  std::vector<DraftNode> draft{};

  bool has_started = false, is_cancelled = false, is_finished = false;
  InferenceResult completion{};
};

kernels::Draw draw_of(const Sampling& sampling, int64_t index);

inline kernels::Draw Sequence::draw(int64_t ahead) const {
  return draw_of(request.sampling, completion.tokens + ahead);
}

// The arguments of `kernels::sample`, on the CPU.
Tensor as_tensor(std::span<const kernels::Draw> draws);

constexpr const char* kNonFiniteLogits =
    "the model's logits are non-finite; check its weights, or try a `precision` with more range";

}  // namespace mantissa
