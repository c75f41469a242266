#pragma once

#include <vector>

#include "autograd/parameter.h"
#include "core/function_ref.h"

namespace mantissa {

// The elements of a parameter that one tensor-parallel rank holds: the same spans in every period of the flat
// whole. Indices are "local" among those, and "whole" in the parameter.
struct Part {
  struct Span {
    int64_t first, count;
  };

  static Part of(const Parameter& parameter, int rank, int ranks);

  int64_t held_per_period() const;
  // How many of the part's elements come before this one of the whole.
  int64_t local_before(int64_t whole) const;
  int64_t whole_index(int64_t local) const;
  // Visits `count` elements from local index `first`, in runs that are consecutive in both.
  void for_each_run(int64_t first, int64_t count,
                    FunctionRef<void(int64_t local, int64_t whole, int64_t length)> visit) const;

  int64_t period;
  std::vector<Span> spans;  // in rising order
};

// The shape of that rank's part.
Shape local_shape(const Parameter& parameter, int rank, int ranks);

}  // namespace mantissa
