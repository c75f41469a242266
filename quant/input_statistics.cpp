#include "quant/input_statistics.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <utility>

#include "kernels/elementwise.h"
#include "kernels/layout.h"
#include "kernels/reduce.h"
#include "quant/matrices.h"

namespace mantissa {
namespace {

constexpr int64_t kStripe = 384;

void add_to(std::vector<float>& totals, const std::vector<float>& terms) {
  std::ranges::transform(totals, terms, totals.begin(), std::plus());
}

}  // namespace

bool InputStatistics::is_usable() const {
  const float total = std::reduce(mean_square.begin(), mean_square.end());
  return total > 0 && std::isfinite(total);
}

double InputStatistics::output_energy(const Tensor& weights) const {
  const std::vector<float> terms = column_dots(product(weights, gram), weights);
  return std::max(std::accumulate(terms.begin(), terms.end(), 0.0), 0.0);
}

void InputStatistics::divide_by(const std::vector<float>& scales) {
  const std::vector<float> factors = reciprocals(scales);
  for (size_t channel = 0; channel < factors.size(); ++channel) {
    amax[channel] *= factors[channel];
    mean_magnitude[channel] *= factors[channel];
    mean_square[channel] *= factors[channel] * factors[channel];
  }
  gram = times_rows(times_columns(gram, factors), factors);
}

std::vector<int32_t> InputStatistics::channels_by_energy() const {
  std::vector<int32_t> order(mean_square.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::sort(order, {}, [&](int32_t channel) { return std::pair(-mean_square[channel], channel); });
  return order;
}

InputSums::InputSums(int64_t channels, Device device, bool with_gram) {
  sums_.amax = sums_.mean_magnitude = sums_.mean_square = std::vector<float>(channels);
  for (int64_t first = 0; with_gram && first < channels; first += kStripe) {
    const int64_t rows = std::min(kStripe, channels - first);
    stripes_.push_back(Tensor::zeros({rows, first + rows}, DType::fp32, device));
  }
}

void InputSums::add(const Tensor& inputs, const std::vector<float>& factors) {
  Tensor by_channel = kernels::transpose(inputs, 0, 1);
  std::ranges::transform(sums_.amax, row_maxima(by_channel), sums_.amax.begin(),
                         [](float a, float b) { return std::max(a, b); });
  const Tensor x = factors.empty() ? inputs : times_rows(inputs, factors);
  if (!factors.empty()) by_channel = times_columns(by_channel, factors);
  sums_.tokens += x.rows();
  add_to(sums_.mean_magnitude, kernels::sum(kernels::unary(kernels::Unary::abs, x), 0).to_floats());
  add_to(sums_.mean_square, column_dots(x, x));
  for (const Tensor& stripe : stripes_) {
    const int64_t end = stripe.columns();
    kernels::gemm(QuantizedTensor::plain(by_channel.slice(end - stripe.rows(), stripe.rows())),
                  QuantizedTensor::plain(by_channel.slice(0, end)), stripe,
                  {.transpose_b = true, .accumulate = true});
  }
}

InputStatistics InputSums::finish() {
  const float each = 1 / static_cast<float>(std::max<int64_t>(sums_.tokens, 1));  // an expert may get none
  for (std::vector<float>* means : {&sums_.mean_magnitude, &sums_.mean_square}) {
    for (float& mean : *means) mean *= each;
  }
  if (stripes_.empty()) return std::move(sums_);
  const int64_t channels = std::ssize(sums_.amax);
  const Tensor& gram = sums_.gram = Tensor::empty({channels, channels}, DType::fp32, stripes_[0].device());
  for (const Tensor& stripe : std::exchange(stripes_, {})) {
    const int64_t end = stripe.columns(), first = end - stripe.rows();
    kernels::binary(kernels::Binary::multiply, stripe, Tensor::scalar(each, stripe.device()), stripe);
    kernels::copy_along(1, stripe.rows(), kernels::transpose(stripe, 0, 1), 0, gram.slice(0, end), first);
    kernels::copy_along(1, end, stripe, 0, gram.slice(first, stripe.rows()), 0);
  }
  return std::move(sums_);
}

}  // namespace mantissa
