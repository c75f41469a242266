#include "parallel/gradient_sums.h"

#include <algorithm>
#include <utility>

#include "core/check.h"
#include "kernels/backend.h"
#include "kernels/elementwise.h"

namespace mantissa {

GradientSums::GradientSums(std::vector<FlatUnit>& units, const Mesh& mesh, CollectiveOrder& order,
                           Device device)
    : units_(units),
      mesh_(mesh),
      order_(order),
      keeps_all_(mesh.layout.shard < Shard::gradients || mesh.group(MeshAxis::shard).size() == 1) {
  for (size_t unit = 0; unit < units.size(); ++unit) {
    states_.push_back({keeps_all_ || units[unit].is_small || units[unit].holders.shards->size() == 1});
    if (states_.back().kept) kept_.push_back(unit);
  }
  kept_waiting_ = kept_.size();
  const bool is_narrowed =
      std::ranges::any_of(units, [this](const FlatUnit& unit) { return wire_of(unit) != DType::fp32; });
  most_in_flight_ = keeps_all_ && !is_narrowed ? SIZE_MAX : most_in_flight_on(device);
}

DType GradientSums::wire_of(const FlatUnit& unit) const {
  return unit.holders.shards->size() * unit.holders.replicas->size() > 1 ? mesh_.layout.gradient_wire
                                                                         : DType::fp32;
}

Tensor GradientSums::whole(size_t unit) {
  State& state = states_[unit];
  require(!state.kept || kept_waiting_ == kept_.size() || unit < kept_[kept_waiting_],
          "the gradient of {} or of a parameter beside it is already being summed over the ranks; an op must "
          "take a parameter as one of its inputs",
          units_[unit].segments[0].parameter->name());
  if (!state.whole.defined())
    state.whole = flat_zeros(units_[unit].length, DType::fp32, units_[unit].masters.device());
  return state.whole;
}

bool GradientSums::open_unwritten(size_t unit, int64_t elements) {
  State& state = states_[unit];
  if (state.kept || state.whole.defined()) return false;
  const int64_t length = units_[unit].length;
  state.whole = Tensor::empty({length}, DType::fp32, units_[unit].masters.device());
  if (elements < length) kernels::fill(state.whole.slice(elements, length - elements), 0);
  return true;
}

void GradientSums::clear() {
  in_flight_.clear();  // an exception may have left reductions here
  kept_waiting_ = kept_.size();
  for (size_t unit = 0; unit < units_.size(); ++unit) {
    State& state = states_[unit];
    Tensor& slice = units_[unit].gradients;
    state.completed = 0;
    if (!state.kept) state.whole = {};
    if (const Tensor& lasting = state.kept ? state.whole : slice; lasting.defined())
      kernels::fill(lasting, 0);
    if (slice.defined()) continue;
    const FlatArray& masters = units_[unit].masters;
    slice = state.kept ? units_[unit].holders.shards->own_slice(whole(unit))
                       : flat_zeros(masters.elements(), DType::fp32, masters.device());
  }
}

void GradientSums::complete(size_t unit, bool last_pass) {
  if (!states_[unit].kept) return begin_transient(unit);
  if (!last_pass || !keeps_all_) return;
  ++states_[unit].completed;
  // Leave the final reduction to `finish`, since no backward work remains to overlap it.
  while (kept_waiting_ > 1 &&
         states_[kept_[kept_waiting_ - 1]].completed == units_[kept_[kept_waiting_ - 1]].segments.size())
    begin_next_kept();
}

void GradientSums::end_pass() {
  for (size_t unit = units_.size(); unit-- > 0;) {
    if (!states_[unit].kept) begin_transient(unit);
  }
}

void GradientSums::finish() {
  while (keeps_all_ && kept_waiting_ > 0) begin_next_kept();
  order_.rest();
  // When the other gradients are transient, the small units are reduced here, where the ranks need not
  // negotiate an order. The last pass then makes the same requests as the earlier passes.
  for (size_t left = kept_waiting_; left-- > 0;) begin(kept_[left], states_[kept_[left]].whole);
  land_all_but(0);
  kept_waiting_ = kept_.size();
  const auto sum_slices = [&](const FlatUnit& unit, const Communicator& ranks, DType wire) {
    if (ranks.size() == 1) return;
    const Tensor sum = kernels::converted(unit.gradients, wire);
    in_flight_.push_back({sum, unit.gradients, false, ranks.all_reduce_sum(sum)});
    land_all_but(most_in_flight_);
  };
  for (const FlatUnit& unit : units_) {
    if (unit.holders.shards->size() > 1) sum_slices(unit, *unit.holders.replicas, wire_of(unit));
  }
  land_all_but(0);
  for (const FlatUnit& unit : units_) {
    if (unit.holders.has_partial_gradients && !unit.is_split)
      sum_slices(unit, *unit.holders.tensor, DType::fp32);
  }
  land_all_but(0);
  for (const FlatUnit& unit : units_) sum_over_twins(unit);
}

// The twins slice the parameter alike, so each needs only the others' slices. All add them in rank order.
void GradientSums::sum_over_twins(const FlatUnit& unit) const {
  constexpr int64_t kPiece = int64_t{1} << 20;
  for (int64_t first = 0; !unit.holders.twins.empty() && first < unit.gradients.elements(); first += kPiece) {
    const Tensor own = unit.gradients.slice(first, std::min(kPiece, unit.gradients.elements() - first));
    std::vector<Transfer> sends, terms;
    for (const int twin : unit.holders.twins) {
      sends.push_back({twin, own});
      terms.push_back({twin, kernels::empty_like(own)});
    }
    mesh_.group(MeshAxis::pipeline).exchange(sends, terms);
    for (size_t term = 1; term < terms.size(); ++term)
      kernels::binary(kernels::Binary::add, term == 1 ? terms[0].tensor : own, terms[term].tensor, own);
  }
}

void GradientSums::serve(size_t unit) {
  begin(unit, flat_zeros(units_[unit].length, wire_of(units_[unit]), units_[unit].masters.device()));
}

void GradientSums::begin(size_t unit, const Tensor& whole) {
  const Tensor sent = kernels::converted(whole, wire_of(units_[unit]));
  const Communicator& shards = *units_[unit].holders.shards;
  in_flight_.push_back({shards.own_slice(sent), units_[unit].gradients, !states_[unit].kept,
                        shards.size() > 1 ? shards.reduce_scatter(sent)
                                          : units_[unit].holders.replicas->all_reduce_sum(sent)});
  land_all_but(most_in_flight_);
}

void GradientSums::begin_transient(size_t unit) {
  if (!states_[unit].whole.defined()) return;
  order_.await({Request::Kind::sum, unit});
  begin(unit, std::exchange(states_[unit].whole, {}));
}

void GradientSums::begin_next_kept() {
  const size_t unit = kept_[--kept_waiting_];
  order_.await({Request::Kind::last_sum, unit});
  begin(unit, states_[unit].whole);
}

void GradientSums::land_all_but(size_t count) {
  for (; in_flight_.size() > count; in_flight_.pop_front()) {
    auto& [sum, total, adds, arrival] = in_flight_.front();
    arrival.join();
    if (adds) {
      kernels::binary(kernels::Binary::add, total, sum, total);
    } else if (sum.data() != total.data()) {
      kernels::convert(sum, total);
    }
  }
}

}  // namespace mantissa
