#include "parallel/gradient_buckets.h"

#include <algorithm>

namespace mantissa {
namespace {

// Large enough for a collective to reach the link's speed, and small enough that the last one is short. MPI's
// sums hold up the processor that computes, so there one bucket is best.
int64_t bucket_elements(const Tensor& gradients) {
  return gradients.device() == Device::cpu ? gradients.elements()
                                           : std::min(gradients.elements() / 8, int64_t{1} << 24);
}

}  // namespace

GradientBuckets::GradientBuckets(FlatParameters& parameters, const Communicator& ranks)
    : parameters_(parameters), ranks_(ranks) {
  const Tensor& gradients = parameters.gradients();
  const auto& segments = parameters.segments();
  int64_t length = 0;
  for (size_t end = segments.size(), index = end; index-- > 0;) {
    bucket_of_[segments[index].parameter] = buckets_.size();
    length += segments[index].length;
    // A large parameter does not hold back the small ones behind it.
    if (index > 0 && length < bucket_elements(gradients) &&
        segments[index - 1].length <= bucket_elements(gradients))
      continue;
    buckets_.push_back({index, end - index, gradients.slice(segments[index].first, length)});
    end = index;
    length = 0;
  }
}

void GradientBuckets::complete(const Parameter& parameter) {
  const auto place = bucket_of_.find(&parameter);
  if (place == bucket_of_.end()) return;  // of another model
  ++buckets_[place->second].completed;
  // Nothing is left to run beside the last one.
  while (begun_ + 1 < buckets_.size() && buckets_[begun_].completed == buckets_[begun_].segments)
    begin_next();
}

void GradientBuckets::finish() {
  while (begun_ < buckets_.size()) begin_next();
  reset();
}

void GradientBuckets::reset() {
  ranks_.finish_sums();
  parameters_.release_gradients();
  for (Bucket& bucket : buckets_) bucket.completed = 0;
  begun_ = 0;
}

void GradientBuckets::begin_next() {
  const Bucket& bucket = buckets_[begun_++];
  parameters_.hold_gradients(bucket.first_segment, bucket.segments);
  ranks_.begin_sum(bucket.gradients);
}

}  // namespace mantissa
