#pragma once

#include <vector>

#include "autograd/parameter.h"
#include "core/function_ref.h"

namespace mantissa {

// The elements of a parameter that one tensor-parallel rank holds. The flattened parameter divides into
// periods of `period` elements, and the rank holds the same `spans` of each. A "local" index counts only the
// rank's elements, and a "whole" index counts all of the parameter's.
struct Part {
  struct Span {
    int64_t first, count;
  };

  static Part of(const Parameter& parameter, int rank, int ranks);

  int64_t held_per_period() const;
  // How many of this part's elements come before the whole index `whole`.
  int64_t local_before(int64_t whole) const;
  int64_t whole_index(int64_t local) const;
  // Visits `count` elements from local index `first`, in runs whose local and whole indices are both
  // consecutive.
  void for_each_run(int64_t first, int64_t count,
                    FunctionRef<void(int64_t local, int64_t whole, int64_t length)> visit) const;

  int64_t period;
  std::vector<Span> spans;  // in rising order
};

// Whether tensor parallelism splits the parameter.
inline bool is_split(const Parameter& parameter, bool splits_vocabulary) {
  return parameter.split() && (splits_vocabulary || !parameter.split()->of_vocabulary);
}

// The shape of the part of `parameter` that tensor-parallel rank `rank` holds.
Shape local_shape(const Parameter& parameter, int rank, int ranks);

}  // namespace mantissa
