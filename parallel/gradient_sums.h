#pragma once

#include <deque>

#include "optim/flat_unit.h"
#include "parallel/collective_order.h"
#include "parallel/mesh.h"

namespace mantissa {

// Reduces the gradients over the ranks while backward is still running, into each unit's gradient slice.
//
// A "kept" gradient stays whole for the step and is reduced once, in or after the last pass (micro-batch).
// These reductions run strictly from the last unit to the first, so the ranks agree on the order whatever
// their tapes hold. Any other gradient is "transient": it exists only from its first use in a pass to its
// last, and is then reduced and freed.
class GradientSums : NonCopyable {
 public:
  // How many reductions with temporary buffers may be in flight. MPI's finish before they return.
  static constexpr size_t most_in_flight_on(Device device) { return device == Device::cuda ? 2 : 0; }

  GradientSums(std::vector<FlatUnit>& units, const Mesh& mesh, CollectiveOrder& order, Device device);

  // The unit's whole gradient, which ops accumulate into.
  Tensor whole(size_t unit);
  // Allocates the unit's transient gradient, leaving the first `elements` uninitialised for the caller to
  // write. Returns false, and does nothing, if the gradient is kept or already exists.
  bool open_unwritten(size_t unit, int64_t elements);
  // Whether every gradient is kept. Otherwise only the gradients of `is_small` units are.
  bool keeps_all() const { return keeps_all_; }
  // Zeroes every gradient. The first call allocates them, so a run that only evaluates has none.
  void clear();
  // Reports that this pass's backward has finished the gradient of one of the unit's parameters.
  void complete(size_t unit, bool last_pass);
  void end_pass();
  // Runs the remaining reductions. Kernels queued afterwards see every result.
  void finish();
  // Contributes zeros to a reduction that another rank requested.
  void serve(size_t unit);

 private:
  struct State {
    bool kept;
    Tensor whole{};
    size_t completed = 0;
  };

  struct InFlight {
    Tensor sum, total;
    bool adds;
    Pending arrival;
  };

  DType wire_of(const FlatUnit& unit) const;
  void begin(size_t unit, const Tensor& whole);
  void begin_transient(size_t unit);
  void begin_next_kept();
  void land_all_but(size_t count);
  void sum_over_twins(const FlatUnit& unit) const;

  std::vector<FlatUnit>& units_;
  const Mesh& mesh_;
  CollectiveOrder& order_;
  bool keeps_all_;
  size_t most_in_flight_;
  std::vector<State> states_;
  std::vector<size_t> kept_;
  size_t kept_waiting_;  // how many units at the front of `kept_` have not started their reduction
  std::deque<InFlight> in_flight_;
};

}  // namespace mantissa
