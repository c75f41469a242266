#pragma once

#include <unordered_map>
#include <vector>

#include "core/communicator.h"
#include "optim/flat_parameters.h"

namespace mantissa {

// Sums the gradients over the ranks while backward is still running. The flat buffer is cut into buckets from
// its end, where backward starts. They go strictly in that order, so ranks agree whatever each one's tape
// holds.
class GradientBuckets : Pinned {
 public:
  GradientBuckets(FlatParameters& parameters, const Communicator& ranks);

  // Backward will add no more to this gradient.
  void complete(const Parameter& parameter);
  // Sums the buckets that are left. Later kernels see all the sums.
  void finish();
  // Makes the gradients writable again, as after an exception.
  void reset();

 private:
  struct Bucket {
    size_t first_segment, segments;
    Tensor gradients;
    size_t completed = 0;
  };

  void begin_next();

  FlatParameters& parameters_;
  const Communicator& ranks_;
  std::vector<Bucket> buckets_;
  std::unordered_map<const Parameter*, size_t> bucket_of_;
  size_t begun_ = 0;
};

}  // namespace mantissa
