#pragma once

#include <string>

#include "core/tensor.h"

namespace mantissa {

// A group of ranks. Every rank makes the same calls in the same order, from one thread.
class Communicator {
 public:
  virtual ~Communicator() = default;

  virtual int rank() const = 0;
  virtual int size() const = 0;
  // How many of the ranks share this rank's machine, and so its memory.
  virtual int ranks_on_node() const = 0;

  // Replaces an FP32 tensor by its sum over the ranks. Every rank gets the same bits, and the same in every
  // run.
  virtual void sum(const Tensor& tensor) const = 0;
  // The same, but maybe beside the kernels that follow, which must leave the tensor alone until
  // `finish_sums`.
  virtual void begin_sum(const Tensor& tensor) const { sum(tensor); }
  virtual void finish_sums() const {}
  // Replaces an int32 tensor by its element-wise maximum over the ranks.
  virtual void maximum(const Tensor& tensor) const = 0;
  // Every rank's `text`, in rank order.
  virtual std::vector<std::string> gather(const std::string& text) const = 0;
};

}  // namespace mantissa
