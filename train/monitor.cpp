#include "train/monitor.h"

#include <algorithm>
#include <bit>
#include <cmath>

#include "kernels/elementwise.h"
#include "kernels/reduce.h"
#include "kernels/rounding_error.h"

namespace mantissa {
namespace {

// The log-sum-exp of scores that are multiplied by this factor is, after dividing by it again, within
// log(keys) / 4096 of the largest score. Every attention kernel returns that log-sum-exp, whereas none
// returns the scores.
constexpr float kSharpening = 4096;

// Like std::max, but NaN wins.
double worse(double a, double b) { return std::isnan(b) || b > a ? b : a; }

void raise(std::optional<double>& largest, double value) { largest = worse(largest.value_or(value), value); }

constexpr int32_t kAbsent = INT32_MIN;

// Integers that sort like the floats, with an absent value lowest and NaN highest, for an all-reduce of
// maxima.
int32_t sortable(std::optional<double> value) {
  if (!value) return kAbsent;
  const auto bits = std::bit_cast<int32_t>(static_cast<float>(*value));
  return std::isnan(*value) ? INT32_MAX : (bits < 0 ? bits ^ INT32_MAX : bits);
}

double from_sortable(int32_t key) { return std::bit_cast<float>(key < 0 ? key ^ INT32_MAX : key); }

// Visits each figure that is summed over the ranks, and each whose maximum is taken.
void for_each_figure(LayerStats& layer, const auto& sum, const auto& maximum) {
  sum(layer.grad_norm);
  for (std::optional<double>* norm : {&layer.weight_norm, &layer.update_norm}) {
    if (*norm) sum(**norm);
  }
  maximum(layer.activation_max);
  maximum(layer.attention_logit_max);
  for (auto& [amax, scale, error] : layer.operands) {
    maximum(amax);
    maximum(scale);
    for (int64_t* count : {&error.elements, &error.non_finite, &error.underflowed, &error.clipped})
      sum(*count);
    sum(error.signal);
    sum(error.noise);
  }
}

void reduce_over(const Communicator& ranks, Device device, std::vector<LayerStats>& layers) {
  std::vector<float> sums;
  std::vector<int32_t> maxima;
  for (LayerStats& layer : layers)
    for_each_figure(
        layer, [&](auto value) { sums.push_back(static_cast<float>(value)); },
        [&](auto value) { maxima.push_back(sortable(value)); });
  const Tensor all_sums = Tensor::from_floats({std::ssize(sums)}, sums).to(device);
  const Tensor all_maxima = Tensor::from_ints({std::ssize(maxima)}, maxima).to(device);
  ranks.all_reduce_sum(all_sums);
  ranks.all_reduce_max(all_maxima);
  sums = all_sums.to_floats();
  const Tensor on_host = all_maxima.to(Device::cpu);
  auto sum = sums.begin();
  auto maximum = on_host.ints().begin();
  for (LayerStats& layer : layers) {
    for_each_figure(
        layer, [&]<class Number>(Number& value) { value = static_cast<Number>(*sum++); },
        [&](auto& value) {
          if (const int32_t key = *maximum++; key != kAbsent) value = from_sortable(key);
        });
  }
}

}  // namespace

Monitor::Monitor(const Module& model, const ModelShards& shards, int64_t sampled_elements)
    : shards_(shards), sampled_elements_(sampled_elements) {
  std::map<std::string, size_t> by_name;
  for (const Parameter* parameter : model.parameters()) {
    const std::string& name = parameter->name();
    const auto [place, is_new] = by_name.try_emplace(name.substr(0, name.rfind('.')), layers_.size());
    if (is_new) layers_.push_back({place->first});
    index_of_[parameter] = place->second;
    if (!parameter->is_frozen()) layers_[place->second].weight_norm = 0;
  }
}

LayerStats* Monitor::layer_of(const Parameter& parameter) {
  const auto found = index_of_.find(&parameter);
  return found != index_of_.end() ? &layers_[found->second] : nullptr;  // a loss may use another model too
}

void Monitor::rounded(const Parameter& weight, int operand, const Tensor& source,
                      const QuantizedTensor& matrix, bool transposed) {
  LayerStats* layer = layer_of(weight);
  if (layer == nullptr) return;
  OperandStats& stats = layer->operands[operand];
  stats.amax = worse(stats.amax, kernels::amax(source).item());
  stats.scale = worse(stats.scale, kernels::largest_scale(matrix));
  stats.error += kernels::sample_rounding(source, matrix, transposed, sampled_elements_);
  if (operands == nullptr) return;
  Tensor& copy = (*operands)[layer->name + "." + std::string(kOperandNames[operand])];
  if (!copy.defined()) copy = source.to(Device::cpu).clone();
}

void Monitor::activation(const Parameter& weight, const Tensor& values) {
  latest_ = layer_of(weight);
  if (latest_ != nullptr) raise(latest_->activation_max, kernels::amax(values).item());
}

void Monitor::attention(const Tensor& qkv, const kernels::AttentionSpec& spec) {
  if (latest_ == nullptr) return;
  kernels::AttentionSpec sharp = spec;
  sharp.scale = spec.score_scale() * kSharpening;
  for (const float largest : kernels::attention(qkv, sharp).log_weights.to_floats())
    raise(latest_->attention_logit_max, largest / kSharpening);
}

void Monitor::sum_squares(FunctionRef<Tensor(size_t, const FlatUnit::Segment&)> values,
                          FunctionRef<void(LayerStats&, double)> add) {
  for (size_t unit = 0; unit < shards_.units.size(); ++unit) {
    const bool counts = shards_.units[unit].counts();
    for (const FlatUnit::Segment& segment : shards_.units[unit].segments) {
      const bool has_any = counts && shards_.units[unit].overlap(segment).count > 0;
      add(*layer_of(*segment.parameter), has_any ? kernels::sum_of_squares(values(unit, segment)).item() : 0);
    }
  }
}

void Monitor::measure_gradients_and_weights(double unscale) {
  const std::vector<FlatUnit>& units = shards_.units;
  sum_squares(
      [&](size_t unit, const auto& segment) { return units[unit].part_of(units[unit].gradients, segment); },
      [&](LayerStats& layer, double squares) { layer.grad_norm += squares * unscale * unscale; });
  sum_squares(
      [&](size_t unit, const auto& segment) { return units[unit].masters_of(segment).values(); },
      [](LayerStats& layer, double squares) { layer.weight_norm = layer.weight_norm.value_or(0) + squares; });
}

// Every rank must have the same figures, even for layers that it does not hold.
void Monitor::expect_update_norms() {
  for (LayerStats& layer : layers_) {
    if (layer.weight_norm) layer.update_norm = 0;
  }
}

void Monitor::measure_update(FunctionRef<void()> update) {
  expect_update_norms();
  const std::vector<FlatUnit>& units = shards_.units;
  std::vector<Tensor> moves(units.size());
  std::ranges::transform(units, moves.begin(),
                         [](const FlatUnit& unit) { return unit.masters.values().clone(); });
  update();
  for (size_t unit = 0; unit < units.size(); ++unit)
    kernels::binary(kernels::Binary::subtract, units[unit].masters.values(), moves[unit], moves[unit]);
  sum_squares(
      [&](size_t unit, const auto& segment) { return units[unit].part_of(moves[unit], segment); },
      [](LayerStats& layer, double squares) { layer.update_norm = layer.update_norm.value_or(0) + squares; });
}

void Monitor::measure_last_update(const Optimizer& optimizer) {
  expect_update_norms();
  sum_squares(
      [&](size_t /*unit*/, const auto& segment) { return optimizer.last_direction(*segment.parameter); },
      [](LayerStats& layer, double squares) { layer.update_norm = layer.update_norm.value_or(0) + squares; });
}

std::vector<LayerStats> Monitor::finish(Device device) const {
  std::vector<LayerStats> layers = layers_;
  if (shards_.mesh.world().size() > 1) reduce_over(shards_.mesh.world(), device, layers);
  for (LayerStats& layer : layers) {
    layer.grad_norm = std::sqrt(layer.grad_norm);
    for (std::optional<double>* norm : {&layer.weight_norm, &layer.update_norm}) {
      if (*norm) *norm = std::sqrt(**norm);
    }
  }
  return layers;
}

}  // namespace mantissa
