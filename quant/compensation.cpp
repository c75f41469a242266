#include "quant/compensation.h"

#include <algorithm>
#include <numeric>

#include "kernels/cpu/team.h"
#include "kernels/embedding.h"
#include "kernels/layout.h"
#include "precision/packed_weight.h"
#include "quant/matrices.h"

namespace mantissa {
namespace {

constexpr int64_t kRows = Compensation::Turn::kRows;
constexpr double kLeastDamping = 1e-6, kMostDamping = 10;

}  // namespace

std::array<float, 4> Compensation::Turn::costs_of_zero(int64_t row) const {
  std::array<float, 4> costs{}, errors{};
  const auto r = [&](int64_t i, int64_t j) {
    return panel_->diagonal[(column_ + i) * panel_->width + column_ + j];
  };
  for (int64_t ahead = 0; ahead < 4; ++ahead) {
    const int64_t at = (column_ + ahead) * kRows + row;
    float pull = pulls_[at];
    for (int64_t before = 0; before < ahead; ++before) pull += errors[before] * r(before, ahead);
    errors[ahead] = -pull / r(ahead, ahead);
    costs[ahead] = std::abs((weights_[at] - errors[ahead]) * r(ahead, ahead));
  }
  return costs;
}

std::optional<Compensation> Compensation::prepare(const InputStatistics& inputs, std::vector<int32_t> order,
                                                  double damping) {
  const Tensor indices = indices_on(inputs.gram.device(), order);
  const Tensor ordered =
      kernels::embed(kernels::transpose(kernels::embed(inputs.gram, indices), 0, 1), indices);
  const double mean = std::accumulate(inputs.mean_square.begin(), inputs.mean_square.end(), 0.0) /
                      static_cast<double>(order.size());
  for (;; damping = std::max(10 * damping, kLeastDamping)) {
    if (auto factor = UpperFactor::of(ordered, damping * mean)) {
      Compensation ready;
      ready.factor_ = std::move(*factor);
      ready.order_ = std::move(order);
      ready.damping_ = damping;
      return ready;
    }
    if (damping >= kMostDamping) return {};
  }
}

Tensor Compensation::sweep_panels(const Tensor& weights, PanelStep fix) const {
  const Device device = weights.device();
  const int64_t rows = weights.rows();
  const Tensor indices = indices_on(device, order_);
  const Tensor by_turn = kernels::embed(kernels::transpose(weights, 0, 1), indices);
  const Tensor errors = Tensor::empty(by_turn.shape(), DType::fp32, device);
  const Tensor stored = Tensor::empty(by_turn.shape(), DType::fp32, device);
  for (const UpperFactor::Panel& panel : factor_.panels) {
    const Tensor own = by_turn.slice(panel.first, panel.width);
    const Tensor pulls =
        panel.first == 0
            ? Tensor::zeros({panel.width, rows})
            : product(panel.above, errors.slice(0, panel.first), {.transpose_a = true}).to(Device::cpu);
    const Tensor values = own.to(Device::cpu).clone();
    fix(panel, values, pulls);
    stored.slice(panel.first, panel.width).copy_from(values);
    errors.slice(panel.first, panel.width).copy_from(difference(own, stored.slice(panel.first, panel.width)));
  }
  return stored;
}

Tensor Compensation::sweep(const Tensor& weights, FunctionRef<void(const Turn&)> decide) const {
  const Tensor stored =
      sweep_panels(weights, [&](const UpperFactor::Panel& panel, const Tensor& values, const Tensor& pulls) {
        cpu::parallel_for(ceil_div(weights.rows(), kRows),
                          [&](int64_t task) { sweep_rows(panel, values, pulls, task * kRows, decide); });
      });
  std::vector<int32_t> turn_of(order_.size());
  for (int32_t turn = 0; const int32_t channel : order_) turn_of[channel] = turn++;
  return kernels::transpose(kernels::embed(stored, indices_on(weights.device(), turn_of)), 0, 1);
}

// A column adds zᵀ·G·z to the error, where G is the outputs' Gram matrix, and z is what rounding takes from
// the column's compensated weights. So each column is itself a problem of GPTQ's kind, along its rows.
void Compensation::sweep_both_axes(const Tensor& weights, const Compensation& outputs,
                                   Decision decide) const {
  const Device device = weights.device();
  const int64_t rows = weights.rows();
  const Tensor ordered = kernels::embed(weights, indices_on(device, outputs.order_));
  sweep_panels(ordered, [&](const UpperFactor::Panel& panel, const Tensor& values, const Tensor& pulls) {
    const Tensor remainders = Tensor::empty({rows, panel.width}, DType::fp32, device);
    for (const UpperFactor::Panel& band : outputs.factor_.panels) {
      const Tensor band_pulls =
          band.first == 0
              ? Tensor::zeros({panel.width, band.width})
              : product(remainders.slice(0, band.first), band.above, {.transpose_a = true}).to(Device::cpu);
      const Tensor own_remainders = Tensor::empty({band.width, panel.width}, DType::fp32);
      std::vector<float> errors(band.width);
      for (int64_t column = 0; column < panel.width; ++column) {
        const float* r = &panel.diagonal[column * panel.width];
        float* value = values.data<float>() + column * rows + band.first;
        float* pull = pulls.data<float>() + column * rows + band.first;
        float* band_pull = band_pulls.data<float>() + column * band.width;
        for (int64_t row = 0; row < band.width; ++row) {
          const float* s = &band.diagonal[row * band.width];
          const float compensated = value[row] + pull[row] / r[column];
          const float stored = decide(outputs.order_[band.first + row], order_[panel.first + column],
                                      value[row], compensated + band_pull[row] / s[row]);
          const float remainder = compensated - stored;
          for (int64_t later = row + 1; later < band.width; ++later) band_pull[later] += remainder * s[later];
          own_remainders.data<float>()[row * panel.width + column] = remainder;
          errors[row] = std::exchange(value[row], stored) - stored;
        }
        for (int64_t later = column + 1; later < panel.width; ++later) {
          const float share = r[later];
          pull += rows;
          for (int64_t row = 0; row < band.width; ++row) pull[row] += errors[row] * share;
        }
      }
      remainders.slice(band.first, band.width).copy_from(own_remainders);
    }
  });
}

void Compensation::sweep_rows(const UpperFactor::Panel& panel, const Tensor& weights, const Tensor& pulls,
                              int64_t first_row, FunctionRef<void(const Turn&)> decide) const {
  const int64_t count = std::min(kRows, weights.columns() - first_row);
  const auto rows_in = [&](const Tensor& tensor, int64_t column) {
    return tensor.floats().subspan(column * tensor.columns() + first_row, count);
  };
  std::vector<float> own_weights(panel.width * kRows), own_pulls(panel.width * kRows);
  for (int64_t column = 0; column < panel.width; ++column) {
    std::ranges::copy(rows_in(weights, column), &own_weights[column * kRows]);
    std::ranges::copy(rows_in(pulls, column), &own_pulls[column * kRows]);
  }
  Turn turn;
  turn.first_row = first_row;
  turn.panel_ = &panel;
  turn.weights_ = own_weights.data();
  turn.pulls_ = own_pulls.data();
  for (int64_t column = 0; column < panel.width; ++column) {
    const float* r = &panel.diagonal[column * panel.width];
    turn.column_ = column;
    turn.channel = order_[panel.first + column];
    turn.values = rows_in(weights, column);
    turn.original = std::span(own_weights).subspan(column * kRows, count);
    for (int64_t row = 0; row < count; ++row) turn.values[row] += own_pulls[column * kRows + row] / r[column];
    decide(turn);
    std::array<float, kRows> errors{};
    std::ranges::transform(turn.original, turn.values, errors.begin(), std::minus());
    for (int64_t later = column + 1; later < panel.width; ++later) {
      const float share = r[later];
      for (int64_t row = 0; row < kRows; ++row) own_pulls[later * kRows + row] += errors[row] * share;
    }
  }
}

}  // namespace mantissa
