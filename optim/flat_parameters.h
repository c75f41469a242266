#pragma once

#include <vector>

#include "autograd/parameter.h"

namespace mantissa {

// Every parameter in one buffer of each kind, so that zeroing, reducing, the norm and AdamW are one call
// each. The padding between parameters is zero and stays so.
class FlatParameters : Pinned {
 public:
  struct Segment {
    Parameter* parameter;
    int64_t first;
    int64_t length;  // with the padding
  };

  // Takes over the values of the parameters, initialising those that have none.
  FlatParameters(const std::vector<Parameter*>& parameters, DType compute, uint64_t seed, Device device);

  // False once other buffers have taken the parameters over.
  bool holds_parameters() const;

  const std::vector<Segment>& segments() const { return segments_; }
  const Tensor& masters() const { return masters_; }
  // The masters in the compute dtype; undefined if that is FP32.
  const Tensor& rounded() const { return rounded_; }
  // Allocated on first use, which evaluation never makes.
  const Tensor& gradients();
  // Until they are released, nothing may take the gradients of these segments.
  void hold_gradients(size_t first, size_t count);
  void release_gradients();
  // A byte for each of AdamW's granules: whether it decays.
  Tensor decay_mask() const;

 private:
  std::vector<Segment> segments_;
  Tensor masters_, rounded_, gradients_;
};

}  // namespace mantissa
