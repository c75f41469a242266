#include "quant/smoothing.h"

#include <algorithm>
#include <cmath>

#include "autograd/ops.h"
#include "kernels/cpu/team.h"
#include "kernels/layout.h"
#include "kernels/quantize.h"
#include "quant/matrices.h"

namespace mantissa {
namespace {

constexpr int kPowers = 20, kClips = 10;
constexpr float kClipStep = 0.05F;

Tensor rounded(const Tensor& weights, const QuantSpec& format) {
  return kernels::dequantize(kernels::quantize(weights, format));
}

// Estimates the squared error of the layer's output, assuming independent rounding errors. An input's error
// is uniform over one quantisation step. The largest input sets that step or, with a scale per token, a
// typical token's largest input.
double expected_error(const Tensor& weights, const InputStatistics& inputs, const LayerFormat& format,
                      const std::vector<float>& scales) {
  const Tensor scaled = times_columns(weights, scales),
               errors = difference(scaled, rounded(scaled, format.weights));
  const std::vector<float> weight_squares = column_dots(scaled, scaled),
                           error_squares = column_dots(errors, errors);
  const QuantSpec& input = format.inputs.value();
  double of_weights = 0, largest = 0, gain = 0;
  for (size_t channel = 0; channel < scales.size(); ++channel) {
    const double amax = inputs.amax[channel],
                 typical = std::min(amax, 3.0 * std::sqrt(inputs.mean_square[channel]));
    of_weights += error_squares[channel] * inputs.mean_square[channel] / std::pow(scales[channel], 2);
    largest = std::max(largest, (input.block_scale == BlockScale::none ? amax : typical) / scales[channel]);
    gain += weight_squares[channel];
  }
  // A floating-point input's error is relative to its value, so smoothing does not change it.
  if (input.element.kind == ElementFormat::Kind::minifloat) return of_weights;
  return of_weights + gain * std::pow(largest / std::exp2(input.element.width() - 1), 2) / 12;
}

// Raises each amax to at least the median. A channel that stayed quiet during calibration may still fire
// later, and after smoothing it would then set the scale of all channels.
std::vector<float> at_least_the_median(std::vector<float> maxima) {
  std::vector<float> sorted = maxima;
  std::ranges::sort(sorted);
  for (float& maximum : maxima) maximum = std::max(maximum, sorted[sorted.size() / 2]);
  return maxima;
}

// Clamps each block to a fraction of its amax, which is `reach[block_column * rows + row]`.
Tensor clamped(const Tensor& weights, int64_t group, const std::vector<float>& reach) {
  const Tensor out = weights.to(Device::cpu).clone();
  const int64_t rows = weights.rows(), columns = weights.columns();
  cpu::parallel_for(rows, [&](int64_t row) {
    for (int64_t first = 0; first < columns; first += group) {
      const std::span<float> block =
          out.floats().subspan(row * columns + first, std::min(group, columns - first));
      float limit = 0;
      for (const float value : block) limit = std::max(limit, std::abs(value));
      limit *= reach[first / group * rows + row];
      for (float& value : block) value = std::clamp(value, -limit, limit);
    }
  });
  return out.to(weights.device());
}

}  // namespace

int64_t InputSource::source_of(int64_t channel) const {
  const int64_t size = projection_.head_size;
  return channel / size / projection_.sharing_heads * size + channel % size;
}

std::vector<float> InputSource::tied(std::vector<float> by_channel) const {
  std::vector<float> largest(by_channel.size());
  for (int64_t channel = 0; channel < std::ssize(by_channel); ++channel)
    largest[source_of(channel)] = std::max(largest[source_of(channel)], by_channel[channel]);
  for (int64_t channel = 0; channel < std::ssize(by_channel); ++channel)
    by_channel[channel] = largest[source_of(channel)];
  return by_channel;
}

bool InputSource::divide_by(const std::vector<float>& scales) const {
  if (projection_.source_weight == nullptr) return false;
  std::vector<float> factors(projection_.source_weight->shape()[0], 1);
  for (int64_t channel = 0; channel < std::ssize(scales); ++channel)
    factors[projection_.first_source_row + source_of(channel)] = 1 / scales[channel];
  for (Parameter* parameter : {projection_.source_weight, projection_.source_bias}) {
    if (parameter == nullptr) continue;
    // A zero-centred gain scales the channels by 1 + its value.
    const float offset = parameter == projection_.source_weight ? projection_.source_offset : 0;
    const Tensor value = offset == 0 ? parameter->value() : (Var(parameter->value()) + offset).value();
    const Tensor scaled =
        value.shape().rank() == 1 ? times_columns(value, factors) : times_rows(value, factors);
    parameter->assign(copy_of(offset == 0 ? scaled : (Var(scaled) - offset).value()));
  }
  return true;
}

std::vector<float> smoothquant_scales(const Tensor& weights, const InputStatistics& inputs,
                                      const InputSource& source, const LayerFormat& format,
                                      std::optional<double> alpha) {
  const std::vector<float> input_maxima = source.tied(at_least_the_median(inputs.amax));
  const std::vector<float> weight_maxima = source.tied(row_maxima(kernels::transpose(weights, 0, 1)));
  const auto scales_for = [&](double power) {
    constexpr double kFloor = 1e-5;
    std::vector<float> scales(input_maxima.size());
    std::ranges::transform(input_maxima, weight_maxima, scales.begin(), [&](double input, double weight) {
      if (input < kFloor) return 1.0F;
      return static_cast<float>(
          std::max(std::pow(input, power) / std::pow(std::max(weight, kFloor), 1 - power), kFloor));
    });
    return scales;
  };
  if (alpha) return scales_for(*alpha);
  std::vector<float> best(input_maxima.size(), 1);
  double least = expected_error(weights, inputs, format, best);
  // A static input scale limits α to 0.7. Near 1, every channel reaches the top of the range, and so clips on
  // any text that slightly exceeds the calibration.
  const int most_tenths = format.inputs.value().tensor_scale == TensorScale::delayed ? 7 : 10;
  for (int tenths = 1; tenths <= most_tenths; ++tenths) {
    const std::vector<float> scales = scales_for(tenths / 10.0);
    if (const double error = expected_error(weights, inputs, format, scales); error < least)
      std::tie(least, best) = std::tie(error, scales);
  }
  return best;
}

std::vector<float> awq_scales(const Tensor& weights, const InputStatistics& inputs, const InputSource& source,
                              const QuantSpec& format) {
  const std::vector<float> magnitudes = source.tied(inputs.mean_magnitude);
  std::vector<float> best(magnitudes.size(), 1), scales = best;
  double least = INFINITY;
  for (int power = 0; power < kPowers; ++power) {
    std::ranges::transform(magnitudes, scales.begin(), [&](float mean) {
      return std::max(std::pow(mean, static_cast<float>(power) / kPowers), 1e-4F);
    });
    const auto [low, high] = std::ranges::minmax(scales);
    for (float& scale : scales) scale /= std::sqrt(low * high);
    const Tensor stored = times_columns(rounded(times_columns(weights, scales), format), reciprocals(scales));
    if (const double error = inputs.output_energy(difference(weights, stored)); error < least)
      std::tie(least, best) = std::tie(error, scales);
  }
  return best;
}

Tensor awq_clipped(const Tensor& weights, const InputStatistics& inputs, const QuantSpec& format,
                   int64_t first_row) {
  if (format.block_scale == BlockScale::none || format.block.rows != 1) return weights;
  const int64_t rows = weights.rows(), columns = weights.columns();
  const int64_t group = format.block.columns == BlockShape::kWholeAxis ? columns : format.block.columns;
  std::vector<float> best(ceil_div(columns, group) * rows, 1), least(best.size(), INFINITY);
  for (int clip = 0; clip < kClips; ++clip) {
    const float reach = 1 - kClipStep * static_cast<float>(clip);
    const Tensor errors = kernels::transpose(
        difference(weights, rounded(clamped(weights, group, std::vector(best.size(), reach)), format)), 0, 1);
    for (int64_t first = 0; first < columns; first += group) {
      const int64_t count = std::min(group, columns - first);
      const Tensor own = errors.slice(first, count);
      const std::vector<float> costs =
          column_dots(product(columns_of(inputs.gram.slice(first, count), first, count), own), own);
      for (int64_t row = first_row; row < rows; ++row) {
        if (const int64_t at = first / group * rows + row; costs[row] < least[at])
          std::tie(least[at], best[at]) = std::tie(costs[row], reach);
      }
    }
  }
  return clamped(weights, group, best);
}

}  // namespace mantissa
