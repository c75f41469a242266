#pragma once

#include <memory>
#include <string>

#include "core/tensor.h"

namespace mantissa {

// A handle to a collective that may still be running. Until the handle is joined or destroyed, kernels must
// not touch the collective's tensor; kernels queued afterwards see the result. A caller that discards the
// handle therefore gets an ordinary synchronous call.
class Pending {
 public:
  Pending() = default;
  explicit Pending(std::shared_ptr<void> joins_when_released) : work_(std::move(joins_when_released)) {}
  Pending(Pending&&) = default;
  Pending& operator=(Pending&&) = default;

  void join() { work_.reset(); }

 private:
  std::shared_ptr<void> work_;
};

// One end of a message between two ranks.
struct Transfer {
  int peer;
  Tensor tensor;
};

// A group of ranks and its collectives. Every rank must make the same calls in the same order, from one
// thread. Sums are bitwise identical on every rank and in every run.
class Communicator {
 public:
  virtual ~Communicator() = default;

  virtual int rank() const = 0;
  virtual int size() const = 0;
  // How many of the job's ranks share this rank's machine, and so its memory.
  virtual int ranks_on_node() const = 0;
  // Returns the subgroup of the ranks that pass the same `group`. They keep their relative order.
  virtual std::shared_ptr<const Communicator> split(int group) const = 0;

  // Replaces a floating tensor by its sum over the ranks.
  virtual Pending all_reduce_sum(const Tensor& tensor) const = 0;
  // Replaces an int32 tensor by its element-wise maximum over the ranks.
  virtual Pending all_reduce_max(const Tensor& tensor) const = 0;

  // Both work in place on a flat tensor of equal slices, one for each rank. `reduce_scatter` leaves the sum
  // in this rank's slice, and the other slices undefined. `all_gather` fills in the other ranks' slices.
  virtual Pending reduce_scatter(const Tensor& tensor) const = 0;
  virtual Pending all_gather(const Tensor& tensor) const = 0;
  Tensor own_slice(const Tensor& tensor) const {
    return tensor.slice(tensor.elements() / size() * rank(), tensor.elements() / size());
  }

  // Posts all these sends and receives at once, so that none waits for another. Only the peers need call it.
  // Messages between two ranks match in their order, and a send may last until its receive is posted.
  void exchange(std::vector<Transfer> sends, std::vector<Transfer> receives) const;
  // Fills the tensor with that of rank `root`.
  void broadcast(const Tensor& tensor, int root) const;

  // The same ranks, for tensors on the CPU.
  virtual const Communicator& hosts() const { return *this; }
  // Returns every rank's `text` in rank order on rank 0, and nothing on the others.
  std::vector<std::string> host_gather(const std::string& text) const;
  // These two run between the hosts, so they never wait for a GPU. They return the largest `number` of any
  // rank, and every rank's `text` in rank order.
  virtual int64_t host_max(int64_t number) const = 0;
  virtual std::vector<std::string> host_all_gather(const std::string& text) const = 0;
  // Returns once every rank's host has called it.
  void barrier() const { host_max(0); }

 private:
  // `exchange`, once the empty messages and this rank's to itself are gone.
  virtual void post(const std::vector<Transfer>& sends, const std::vector<Transfer>& receives) const = 0;
};

// Returns a group that holds only this rank, so its collectives do nothing.
std::shared_ptr<const Communicator> lone_rank();

}  // namespace mantissa
