#pragma once

#include <list>
#include <map>

#include "autograd/precision_plan.h"
#include "optim/flat_unit.h"
#include "parallel/collective_order.h"

namespace mantissa {

// All-gathers whole units of weights from the ranks' slices. A kept unit is gathered once after each update,
// and any other unit for each use. Those gathers are prefetched from a forecast: the requests of the previous
// pass of the same kind (such as training or evaluation), for as long as this pass repeats them.
class WeightGathers : NonCopyable {
 public:
  // How many requests to prefetch. A GPU overlaps all-gathers with its kernels. MPI cannot overlap them, so
  // prefetching on a CPU would only cost memory.
  static constexpr size_t ahead_on(Device device) { return device == Device::cuda ? 2 : 0; }
  // Whether a tied embedding is kept whole. Otherwise it is gathered twice in each pass, and no computation
  // can overlap the first gather. On a CPU, saving its memory matters more.
  static constexpr bool keeps_tied_on(Device device) { return device == Device::cuda; }
  // A recomputed block reads its four matrices in order and then in reverse. Looking this many requests ahead
  // keeps each matrix until its second use.
  static constexpr size_t kHorizonWithRecompute = 7;

  WeightGathers(const std::vector<FlatUnit>& units, CollectiveOrder& order, bool recomputes, Device device);

  // Returns the whole unit: its working weights if they have `dtype`, and otherwise its FP32 masters.
  Tensor whole(size_t unit, DType dtype);
  // All-gathers the unit as quantised codes. The result is undefined unless `quantize_slices` quantised it.
  QuantizedTensor codes(size_t unit);
  // Keeps this rank's slice of a flat tensor that never changes, and returns an index for `frozen`, which
  // all-gathers the tensor with padding at its end. Outside a pass, all ranks must call `frozen` together.
  size_t add_frozen(const Tensor& whole, const Communicator& shards);
  Tensor frozen(size_t index);
  // Takes part in an all-gather that another rank requested.
  void serve(Request request);

  // Quantises this rank's slice of each unit that can be all-gathered as codes, for the coming passes.
  void quantize_slices(const PrecisionPlan& plan);
  void begin_pass(int64_t kind);
  void end_pass();
  bool in_pass() const { return forecast_ != nullptr; }

  // `refresh` starts the all-gather of a kept unit, and `settle` joins all such gathers. The slices must not
  // change in between.
  void refresh(size_t unit);
  void settle();

 private:
  struct Gathered {
    Request request;
    Tensor whole;
    Pending arrival;
  };

  // False if a forecast or a script asks for codes that this step's recipe does not produce.
  bool can_travel(Request request) const;
  Tensor slice_for(Request request) const;
  Gathered begin(Request request) const;
  Tensor fetch(Request request);
  void advance_to(Request request);

  const std::vector<FlatUnit>& units_;
  CollectiveOrder& order_;
  size_t ahead_,
      horizon_;  // in requests: how far to prefetch, and how far to look for a unit's reuse
  std::vector<Pending> refreshes_;
  std::vector<QuantizedTensor> quantized_slices_;
  std::vector<std::pair<Tensor, const Communicator*>> frozen_slices_;
  std::map<int64_t, std::vector<Request>> last_passes_;
  std::vector<Request>* forecast_ = nullptr;
  size_t requests_ = 0;  // requests so far in this pass, which are the forecast's first entries
  std::list<Gathered> held_;
};

}  // namespace mantissa
