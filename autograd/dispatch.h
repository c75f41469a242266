#pragma once

// The ops that take tokens to their experts and back. None drops a token or uses atomic sums.

#include <span>

#include "autograd/var.h"
#include "core/communicator.h"

namespace mantissa {

// A stable sort of items into groups, in which each group's rows are padded with zeros to a multiple. Each
// token has the same number of consecutive items.
class Grouping {
 public:
  // `groups_of_items` is int32 [tokens, items of a token] on the CPU.
  Grouping(const Tensor& groups_of_items, int64_t groups, int64_t multiple, Device device);

  // Each group's rows, with its padding.
  const std::vector<int64_t>& sizes() const { return sizes_; }
  // Gives each item's row the value of its token, from [tokens, columns].
  Var spread(const Var& tokens) const;
  // Sums each token's rows in the order of its items, times their FP32 `weights` if those are defined.
  Var collect(const Var& rows, const Var& weights = {}) const;

 private:
  std::vector<int64_t> sizes_;
  Tensor rows_of_items_;
  Tensor items_of_rows_, tokens_of_rows_;  // [rows, 1], with −1 for padding
};

// `split_rows` returns views of consecutive rows, and `join_rows` is its inverse.
std::vector<Var> split_rows(const Var& x, const std::vector<int64_t>& sizes);
Var join_rows(const std::vector<Var>& parts);

// An all-to-all: sends `sent[r]` consecutive rows to each rank r, and returns the `received[r]` rows from
// each.
Var trade_rows(const Var& x, const Communicator& ranks, const std::vector<int64_t>& sent,
               const std::vector<int64_t>& received);

// For ranks that each compute a part of a sum from the same input. The first all-reduces the input's
// gradient, and the second the result.
Var as_input_of_parts(const Var& x, const Communicator& ranks);
Var sum_of_parts(const Var& x, const Communicator& ranks);

}  // namespace mantissa
