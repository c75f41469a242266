#pragma once

// Context and sequence parallelism: which of a micro-batch's tokens a rank computes with. Ops that take
// something for each token, such as ids or targets, get it whole and cut it themselves.

#include <vector>

#include "autograd/var.h"
#include "core/non_copyable.h"

namespace mantissa {

class Communicator;
class Parameter;

// Each `context` rank takes a range of every sequence's positions, and so has [batch, its positions] rows.
// Outside the split linear layers, each `sequence` rank takes a range of those rows, as a matrix. Either
// range may be empty.
struct TokenShare {
  struct Range {
    int64_t first, count;
  };

  // Consecutive rows of this rank's residual stream that are consecutive tokens of one sequence.
  struct Run {
    int64_t first_row, count, sequence, first_position;
  };

  // How the engine that holds the parameter shares tokens of the shape [batch, length].
  static TokenShare for_model_of(const Parameter& parameter, const Shape& tokens);

  bool is_split() const { return context != nullptr || sequence != nullptr; }
  Range positions_of(int context_rank) const;
  Range positions() const;
  // The range of the context rank's rows that this rank's residual stream holds.
  Range rows() const;
  std::vector<Run> runs() const;

  // Cuts `axis`, which runs over whole sequences, to this rank's positions.
  Tensor at_positions(const Tensor& whole, int axis = 1) const;
  // Cuts [batch, length, ...] to the rows of this rank's residual stream.
  Tensor own(const Tensor& whole) const;
  // Over the `sequence` ranks: all-gathers their rows into [batch, positions, columns], and reduce-scatters
  // their partial sums of that shape.
  Tensor gathered(const Tensor& own) const;
  Tensor scattered(const Tensor& partial) const;

  const Communicator* context = nullptr;
  const Communicator* sequence = nullptr;
  int64_t batch = 0, length = 0;
};

// `gathered` and `scattered` as ops. Each is the other's backward.
Var gather_tokens(const Var& x, const TokenShare& share);
Var scatter_tokens(const Var& x, const TokenShare& share);

// Makes `share` the current context's, and unlike a `ContextScope` keeps whatever else ops change in that.
class TokenScope : NonCopyable {
 public:
  explicit TokenScope(const TokenShare& share);
  ~TokenScope();

 private:
  TokenShare outer_;
};

}  // namespace mantissa
