#include "quant/layer_compression.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "autograd/forward_context.h"
#include "autograd/frozen_storage.h"
#include "core/check.h"
#include "core/scale_rules.h"
#include "core/text.h"
#include "kernels/quantize.h"
#include "kernels/reduce.h"
#include "precision/fixed_grid.h"
#include "quant/grid.h"
#include "quant/matrices.h"
#include "quant/pruning.h"

namespace mantissa {
namespace {

constexpr double kDampingForFewTokens = 0.1;
// Compensation along both axes pushes more weights past the end of the grid, so the second axis is damped
// more.
constexpr double kGradientDamping = 0.1;
constexpr float kAtomWeightReach = 0.85F, kAtomInputReach = 0.9F;

std::vector<int32_t> in_order(int64_t channels) {
  std::vector<int32_t> order(channels);
  std::iota(order.begin(), order.end(), 0);
  return order;
}

double root_of_ratio(double part, double whole) { return whole > 0 ? std::sqrt(part / whole) : 0; }

}  // namespace

bool compensates(CompressMethod method) {
  return method == CompressMethod::gptq || method == CompressMethod::atom || method == CompressMethod::yaqa;
}

LayerCompression::LayerCompression(Linear& layer, const CompressOptions& options, LayerStatistics statistics,
                                   std::string defect)
    : layer_(layer),
      options_(options),
      format_(options.formats.at(layer.name())),
      inputs_(std::move(statistics.inputs)),
      gradients_(std::move(statistics.gradients)),
      defect_(std::move(defect)),
      exact_(layer.weight.value()),
      weights_(exact_),
      report_{.layer = layer.name(), .weights = exact_.elements()} {
  require(all_finite(exact_), "{} has non-finite values", layer.weight.name());
  if (defect_.empty() && !inputs_.is_usable()) defect_ = "its calibration inputs are all zero";
}

LayerReport LayerCompression::run(const InputSource& source, int64_t first_to_clip) {
  prune();
  if (!format_.weights.element.packed()) {
    report_.bytes = report_.weights * format_.weights.element.bits / 8;
    measure(weights_);
    layer_.weight.assign(copy_of(weights_));
    return report_;
  }
  const CompressMethod method = options_.method;
  if (method == CompressMethod::awq || method == CompressMethod::smoothquant) smooth(source, first_to_clip);
  if (method == CompressMethod::atom) split_off_outliers();
  if (packed_.pieces.empty()) packed_.pieces.push_back(piece_of(format_, {}));
  if (compensates(method)) round_with_compensation();

  report_.bytes = packed_.bytes();
  measure(kernels::dequantize(PackedWeight{packed_.pieces}.to(options_.device).matrix()));
  FrozenStorage::assign_packed(layer_.weight, [packed = packed_.to(Device::cpu)] { return packed; });
  return report_;
}

bool LayerCompression::is_guided(std::string_view instead) {
  if (!defect_.empty()) report_.fallbacks.push_back(fmt::format("{}, since {}", instead, defect_));
  return defect_.empty();
}

std::optional<Compensation> LayerCompression::compensation(std::vector<int32_t> order,
                                                           std::string_view instead) {
  // With fewer tokens than channels, some input directions look unused only because no token reached them, so
  // the damping is raised.
  const bool too_few = inputs_.tokens < std::ssize(order);
  std::optional<Compensation> ready =
      Compensation::prepare(inputs_, std::move(order),
                            too_few ? std::max(options_.damping, kDampingForFewTokens) : options_.damping);
  if (!ready) {
    report_.fallbacks.push_back(
        fmt::format("{}, since no damping makes its inputs' Gram matrix positive definite", instead));
  } else if (ready->damping() != options_.damping) {
    report_.fallbacks.push_back(
        fmt::format("damping raised to {:g}, since {}", ready->damping(),
                    too_few ? fmt::format("calibration has only {}, fewer than its input channels",
                                          counted(inputs_.tokens, "token"))
                            : "its inputs' Gram matrix is nearly singular"));
  }
  return ready;
}

void LayerCompression::prune() {
  constexpr std::string_view kInstead = "pruned by magnitude";
  if (options_.pruning == Pruning::none) return;
  std::vector<float> importance(weights_.columns(), 1);
  if (options_.pruning != Pruning::magnitude && is_guided(kInstead)) {
    if (options_.pruning == Pruning::wanda) {
      std::ranges::transform(inputs_.mean_square, importance.begin(),
                             [](float square) { return std::sqrt(square); });
    } else if (const auto ready = compensation(in_order(weights_.columns()), kInstead)) {
      weights_ = prune_and_compensate(weights_, *ready);
      return;
    }
  }
  weights_ = prune_by_score(weights_, importance);
}

void LayerCompression::smooth(const InputSource& source, int64_t first_to_clip) {
  if (!is_guided("rounded without smoothing")) return;
  const bool awq = options_.method == CompressMethod::awq;
  if (inputs_.tokens < weights_.columns())
    report_.fallbacks.push_back(fmt::format("{}smoothed by only {}, fewer than its input channels",
                                            awq ? "not clipped, and " : "",
                                            counted(inputs_.tokens, "token")));
  const std::vector<float> scales =
      awq ? awq_scales(weights_, inputs_, source, format_.weights)
          : smoothquant_scales(weights_, inputs_, source, format_, options_.smoothing);
  if (!source.divide_by(scales))
    packed_.input_gains = Tensor::from_floats({std::ssize(scales)}, reciprocals(scales));
  inputs_.divide_by(scales);
  exact_ = times_columns(exact_, scales);
  weights_ = times_columns(weights_, scales);
  if (awq && inputs_.tokens >= weights_.columns())
    weights_ = awq_clipped(weights_, inputs_, format_.weights, first_to_clip);
}

// Quantises the given input channels, or all of them if `channels` is empty. The result is on the CPU.
PackedWeight::Piece LayerCompression::piece_of(const LayerFormat& format,
                                               std::span<const int32_t> channels) const {
  PackedWeight::Piece piece{.input = format.inputs};
  if (!channels.empty()) piece.channels = indices_on(Device::cpu, channels);
  const Tensor own =
      channels.empty() ? weights_ : select_columns(weights_, piece.channels.to(options_.device));
  // Weights that were trained on a fixed grid stay on it, unless smoothing or outliers have changed the
  // matrix.
  const auto& grid = ParameterStorage::grid(layer_.weight);
  const bool keeps_grid =
      grid && grid->scales().spec == format.weights &&
      (options_.method <= CompressMethod::gptq || options_.method == CompressMethod::yaqa);
  piece.matrix = (keeps_grid ? grid->round(own) : kernels::quantize(own, format.weights)).to(Device::cpu);
  if (format.inputs && format.inputs->tensor_scale == TensorScale::delayed)
    piece.input_multiplier =
        Tensor::scalar(tensor_multiplier(std::ranges::max(inputs_.amax), tensor_target(*format.inputs)));
  return piece;
}

void LayerCompression::split_off_outliers() {
  const int64_t outliers = std::min(options_.outliers, weights_.columns() / 4);
  if (outliers == 0 || !is_guided("no INT8 channels")) return;
  std::vector<int32_t> order = inputs_.channels_by_energy();
  std::ranges::reverse(order);
  LayerFormat usual = format_;
  usual.weights.reach = kAtomWeightReach;
  if (usual.inputs) usual.inputs->reach = kAtomInputReach;
  const QuantSpec int8 = format_named("int8");
  packed_.pieces = {piece_of(usual, std::span(order).first(order.size() - outliers)),
                    piece_of({int8, int8}, std::span(order).last(outliers))};
}

void LayerCompression::round_with_compensation() {
  constexpr std::string_view kInstead = "rounded to nearest";
  if (!is_guided(kInstead)) return;
  const auto ready = compensation(
      options_.activation_order ? inputs_.channels_by_energy() : in_order(weights_.columns()), kInstead);
  if (!ready) return;

  // The scales stay as round-to-nearest chose them, so the file does not need to record the sweep's order.
  std::vector<Grid> grids;
  std::vector<std::pair<size_t, int64_t>> places(weights_.columns());
  for (const PackedWeight::Piece& piece : packed_.pieces) {
    for (int64_t column = 0; column < piece.matrix.columns; ++column)
      places[piece.channels.defined() ? piece.channels.ints()[column] : column] = {grids.size(), column};
    grids.emplace_back(piece.matrix);
  }
  const bool keeps_zeros = is_pruned(weights_);
  const auto store = [&](int64_t row, int64_t channel, float original, float compensated) {
    const auto [grid, column] = places[channel];
    return grids[grid].set(row, column, keeps_zeros && original == 0 ? 0 : compensated);
  };
  if (const auto outputs = output_compensation()) return ready->sweep_both_axes(weights_, *outputs, store);
  ready->sweep(weights_, [&](const Compensation::Turn& turn) {
    for (int64_t row = 0; row < std::ssize(turn.values); ++row)
      turn.values[row] = store(turn.first_row + row, turn.channel, turn.original[row], turn.values[row]);
  });
}

std::optional<Compensation> LayerCompression::output_compensation() {
  if (options_.method != CompressMethod::yaqa) return {};
  std::optional<Compensation> ready;
  if (gradients_.tokens >= weights_.rows() && gradients_.is_usable())
    ready = Compensation::prepare(gradients_, gradients_.channels_by_energy(), kGradientDamping);
  if (!ready)
    report_.fallbacks.emplace_back(
        "rounded as by gptq, since calibration has too few tokens with a gradient");
  return ready;
}

void LayerCompression::measure(const Tensor& stored) {
  const Tensor error = difference(exact_, stored);
  report_.weight_error =
      root_of_ratio(kernels::sum_of_squares(error).item(), kernels::sum_of_squares(exact_).item());
  if (inputs_.is_usable())
    report_.output_error = root_of_ratio(inputs_.output_energy(error), inputs_.output_energy(exact_));
}

}  // namespace mantissa
