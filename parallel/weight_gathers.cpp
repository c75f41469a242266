#include "parallel/weight_gathers.h"

#include <algorithm>
#include <span>

#include <numeric>
#include <utility>
#include "core/check.h"
#include "core/host_device.h"

namespace mantissa {

WeightGathers::WeightGathers(const std::vector<FlatUnit>& units, CollectiveOrder& order, bool recomputes,
                             Device device)
    : units_(units),
      order_(order),
      ahead_(ahead_on(device)),
      horizon_(recomputes ? kHorizonWithRecompute : ahead_),
      refreshes_(units.size()),
      quantized_slices_(units.size()) {}

Tensor WeightGathers::whole(size_t unit, DType dtype) {
  const FlatUnit& slices = units_[unit];
  const bool is_working = slices.working().dtype() == dtype || !slices.rounded.defined();
  if (slices.holders.shards->size() == 1) return is_working ? slices.working() : slices.masters.values();
  if (!is_working || !slices.kept.defined())
    return fetch({is_working ? Request::Kind::working : Request::Kind::masters, unit});
  refreshes_[unit].join();
  return slices.kept;
}

QuantizedTensor WeightGathers::codes(size_t unit) {
  QuantizedTensor matrix = quantized_slices_[unit];
  if (!matrix.defined()) return matrix;
  const Shape& shape = units_[unit].segments[0].shape;
  matrix.rows = shape[0];
  matrix.columns = shape[1];
  matrix.codes = fetch({Request::Kind::codes, unit}).slice(0, shape.elements()).reshape(shape);
  return matrix;
}

size_t WeightGathers::add_frozen(const Tensor& whole, const Communicator& shards) {
  const int64_t length = round_up(ceil_div(whole.elements(), shards.size()), 16);
  const int64_t first = std::min(length * shards.rank(), whole.elements());
  const int64_t count = std::min(length, whole.elements() - first);
  frozen_slices_.emplace_back(Tensor::zeros({length}, whole.dtype(), whole.device()), &shards);
  frozen_slices_.back().first.slice(0, count).copy_from(whole.slice(first, count));
  return frozen_slices_.size() - 1;
}

Tensor WeightGathers::frozen(size_t index) {
  return in_pass() ? fetch({Request::Kind::frozen, index}) : begin({Request::Kind::frozen, index}).whole;
}

void WeightGathers::serve(Request request) {
  if (can_travel(request)) begin(request);
}

void WeightGathers::quantize_slices(const PrecisionPlan& plan) {
  for (size_t unit = 0; unit < units_.size(); ++unit) {
    quantized_slices_[unit] = {};
    if (units_[unit].kept.defined()) continue;
    if (const auto cast = plan.request_for_slices(*units_[unit].segments[0].parameter)) {
      const Tensor slice = units_[unit].working();
      const int64_t columns = std::gcd(slice.elements(), 1024);
      quantized_slices_[unit] =
          kernels::quantize(slice.reshape({slice.elements() / columns, columns}), cast->spec, cast->options);
    }
  }
}

void WeightGathers::begin_pass(int64_t kind) { forecast_ = &last_passes_[kind]; }

void WeightGathers::end_pass() {
  std::exchange(forecast_, nullptr)->resize(std::exchange(requests_, 0));
  held_.clear();
}

void WeightGathers::refresh(size_t unit) {
  if (units_[unit].kept.defined())
    refreshes_[unit] = units_[unit].holders.shards->all_gather(units_[unit].kept);
}

void WeightGathers::settle() {
  for (Pending& refresh : refreshes_) refresh.join();
}

bool WeightGathers::can_travel(Request request) const {
  return request.kind != Request::Kind::codes || quantized_slices_[request.unit].defined();
}

Tensor WeightGathers::slice_for(Request request) const {
  switch (request.kind) {
    case Request::Kind::frozen: return frozen_slices_[request.unit].first;
    case Request::Kind::codes: return quantized_slices_[request.unit].codes.flat();
    case Request::Kind::masters: return units_[request.unit].masters.values();
    default: return units_[request.unit].working();
  }
}

WeightGathers::Gathered WeightGathers::begin(Request request) const {
  const Tensor slice = slice_for(request);
  const Communicator& shards = request.kind == Request::Kind::frozen ? *frozen_slices_[request.unit].second
                                                                     : *units_[request.unit].holders.shards;
  const Tensor whole = Tensor::empty({slice.elements() * shards.size()}, slice.dtype(), slice.device());
  shards.own_slice(whole).copy_from(slice);
  return {request, whole, shards.all_gather(whole)};
}

Tensor WeightGathers::fetch(Request request) {
  if (!in_pass())
    fail("{} is sharded, so only a loss function can use it; all ranks together can call its gathered()",
         units_[request.unit].segments[0].parameter->name());
  if (requests_ == 0 || (*forecast_)[requests_ - 1] != request) advance_to(request);
  Gathered& found = *std::ranges::find(held_, request, &Gathered::request);
  found.arrival.join();
  return found.whole;
}

void WeightGathers::advance_to(Request request) {
  const size_t place = requests_++;
  if (place >= forecast_->size() || (*forecast_)[place] != request) {
    forecast_->resize(place);  // the forecast was wrong, so drop the rest of it
    forecast_->push_back(request);
  }
  const auto within = [&](size_t distance) {
    return std::span(*forecast_).subspan(place, std::min(distance + 1, forecast_->size() - place));
  };
  std::erase_if(
      held_, [&](const Gathered& held) { return std::ranges::count(within(horizon_), held.request) == 0; });
  for (const Request& next : within(ahead_)) {
    if (!can_travel(next) || std::ranges::count(held_, next, &Gathered::request) > 0) continue;
    order_.await(next);
    held_.push_back(begin(next));
  }
}

}  // namespace mantissa
