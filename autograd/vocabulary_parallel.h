#pragma once

// The embedding, the head and the loss, when each tensor-parallel rank holds a range of the vocabulary.

#include <optional>

#include "autograd/loss.h"
#include "autograd/token_share.h"

namespace mantissa {

// `ids` are whole, and the result has the rows of this rank's residual stream.
Var embed_by_vocabulary(const TokenShare& share, const Tensor& ids, Parameter& table,
                        std::optional<int64_t> padding);

// The cross-entropy or, with a teacher, the divergence from that. `targets` and the teacher's hidden state
// are whole. The ranks' sums and counts add up to the loss's.
Loss loss_by_vocabulary(const TokenShare& share, const Logits& logits, const Tensor& targets,
                        const Logits* teacher);

}  // namespace mantissa
