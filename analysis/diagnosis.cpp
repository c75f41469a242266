#include "analysis/diagnosis.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <numeric>

#include "core/check.h"
#include "core/device_runtime.h"

namespace mantissa {

std::string Spike::describe() const {
  if (diverged) return fmt::format("step {}: the run has diverged", step);
  return fmt::format(
      "step {}: the loss is {:.4g} (usually {:.4g}) and the gradient norm {:.3g} (usually {:.3g})", step,
      loss, usual_loss, grad_norm, usual_grad_norm);
}

namespace analysis {
namespace {

constexpr int64_t kSampledElements = int64_t{1} << 17;
constexpr size_t kMostPlaces = 16, kPlacesInWords = 3;
// FP32 activations take up to this many times the memory of the run's own.
constexpr int64_t kWidening = 4;

struct Trial {
  double loss, grad_norm;
  std::vector<LayerStats> layers;

  std::string describe() const {
    return fmt::format("a loss of {:.4g} and a gradient norm of {:.3g}", loss, grad_norm);
  }
};

// How far a result lies toward being a spike: 0 is usual, and 1 is the limit.
double severity(double loss, double grad_norm, const SpikeDetector::Normal& normal) {
  if (!std::isfinite(loss) || !std::isfinite(grad_norm)) return INFINITY;
  // fmax drops a NaN, which stands for a figure whose usual value is not known.
  return std::fmax(0, std::fmax((loss - normal.loss) / (normal.limits.loss - normal.loss),
                                std::log(grad_norm / normal.grad_norm) /
                                    std::log(normal.limits.gradient_norm / normal.grad_norm)));
}

// The layer with the highest score, or the first whose score is not finite.
std::string worst_layer(const std::vector<LayerStats>& layers, FunctionRef<double(size_t)> score) {
  std::pair<double, size_t> worst{-INFINITY, 0};
  for (size_t index = 0; index < layers.size(); ++index) {
    const double own = score(index);
    if (!std::isfinite(own)) return layers[index].name;
    if (own > worst.first) worst = {own, index};
  }
  return layers[worst.second].name;
}

std::string first_with_non_finite_activations(const Trial& trial) {
  const auto found = std::ranges::find_if(
      trial.layers, [](const LayerStats& layer) { return !std::isfinite(layer.activation_max.value_or(0)); });
  return found != trial.layers.end() ? found->name : "";
}

// Follows the operands in the order in which a step rounds them, to the first that rounding ruins, or else
// the worst.
std::string blame_format(const Trial& own, Spike& spike) {
  constexpr double kRuined = 0.25;  // the error's energy as a share of the signal's
  double worst = 0;
  std::string words;
  const auto inspect = [&](const LayerStats& layer, size_t operand) {
    const auto& [amax, scale, error] = layer.operands[operand];
    const bool overflowed = !std::isfinite(amax + error.noise) ||
                            (operand == 1 && !std::isfinite(layer.activation_max.value_or(0)));
    const double harm = overflowed ? INFINITY : (error.signal > 0 ? error.noise / error.signal : 0);
    if (error.elements == 0 || worst >= kRuined || harm <= worst) return;
    worst = harm;
    spike.layer = layer.name;
    words = overflowed ? fmt::format(", whose {} GEMM overflows", kGemmNames[operand / 2])
                       : fmt::format(
                             ", whose {} in the {} GEMM has a signal-to-noise ratio of {:.1f} dB, with "
                             "{:.3g}% clipped and {:.3g}% flushed to zero",
                             kOperandNames[operand], kGemmNames[operand / 2], error.sqnr_db(),
                             100 * error.share(error.clipped), 100 * error.share(error.underflowed));
  };
  for (const LayerStats& layer : own.layers) {
    for (const size_t operand : {0, 1}) inspect(layer, operand);
  }
  for (auto layer = own.layers.rbegin(); layer != own.layers.rend(); ++layer) {
    for (const size_t operand : {2, 3, 4, 5}) inspect(*layer, operand);
  }
  return words;
}

std::string blame_batch(const Trial& exact, const Trial& healthy, Spike& spike) {
  constexpr double kJump = 4;
  for (size_t index = 0; index < exact.layers.size(); ++index) {
    const double now = exact.layers[index].activation_max.value_or(0),
                 usual = healthy.layers[index].activation_max.value_or(INFINITY);
    if (now <= kJump * usual) continue;
    spike.layer = exact.layers[index].name;
    return fmt::format(", whose activations reach {:.3g} instead of {:.3g}", now, usual);
  }
  spike.layer = worst_layer(exact.layers, [&](size_t index) {
    return exact.layers[index].grad_norm - healthy.layers[index].grad_norm;
  });
  return ", whose gradient grows most";
}

std::string blame_optimizer(const Trial& healthy, Spike& spike) {
  spike.layer = first_with_non_finite_activations(healthy);
  if (!spike.layer.empty()) return ", whose activations overflow first";
  spike.layer = worst_layer(healthy.layers, [&](size_t index) {
    const LayerStats& layer = healthy.layers[index];
    return layer.weight_norm > 0 ? layer.update_norm.value_or(0) / *layer.weight_norm : 0;
  });
  return ", whose weights the last update moved most for their size";
}

std::vector<std::string> places_of(Trainer& trainer, const Suspects& suspects) {
  if (suspects.locate(0).empty()) return {};
  const std::vector<float> losses = trainer.losses_by_sample(suspects.batch, suspects.loss);
  std::vector<int64_t> order(losses.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, std::greater{}, [&](int64_t index) {
    return std::isnan(losses[index]) ? INFINITY : losses[index];
  });
  order.resize(std::min(order.size(), kMostPlaces));
  std::vector<std::string> places(order.size());
  std::ranges::transform(order, places.begin(), [&](int64_t index) {
    return fmt::format("{} (loss {:.4g})", suspects.locate(index), losses[index]);
  });
  return places;
}

// The samples in a micro-batch of a wider precision, or 0 if even one would not fit on some rank.
int64_t samples_that_fit(Trainer& trainer, const Batch& batch) {
  const Mesh& mesh = trainer.shards().mesh;
  const int64_t usual = mesh.layout.micro_batch_for(ceil_div(batch.samples(), mesh.batch_share().count),
                                                    trainer.options.micro_batch);
  if (usual >= kWidening) return usual / kWidening;
  const MemoryUse memory = memory_use(trainer.device);
  const double more = static_cast<double>(memory.peak_bytes - memory.bytes) *
                      static_cast<double>(kWidening - usual) / static_cast<double>(usual);
  return mesh.world().host_max(
             more > runtime_of(trainer.device).available_bytes(mesh.world().ranks_on_node()) ? 1 : 0) == 0
             ? 1
             : 0;
}

}  // namespace

std::vector<LayerStats> diagnose(Trainer& trainer, const SpikeDetector& detector, const Suspects& suspects,
                                 Spike& spike) {
  const int64_t samples = samples_that_fit(trainer, suspects.batch);
  const auto repeat = [&](const Batch& batch, const Precision* other) {
    Monitor monitor(suspects.model, trainer.shards(), kSampledElements);
    if (other == nullptr) monitor.operands = suspects.operands;
    Trial trial{trainer.dry_run(batch, suspects.loss, monitor, other, other != nullptr ? samples : 0), 0, {}};
    if (other != nullptr) monitor.measure_last_update(trainer.optimizer());
    trial.layers = monitor.finish(trainer.device);
    for (const LayerStats& layer : trial.layers)
      trial.grad_norm = std::hypot(trial.grad_norm, layer.grad_norm);
    return trial;
  };
  const Trial own = repeat(suspects.batch, nullptr);
  spike.places = places_of(trainer, suspects);
  if (samples == 0) {
    spike.verdict = "The cause is not known, because there is no memory to repeat the step in FP32.";
    return own.layers;
  }

  SpikeDetector::Normal normal = detector.normal_at(spike.step);
  // A run that diverges at once has no usual loss yet, but it should stay near its first.
  if (std::isnan(normal.loss))
    normal = {detector.first_loss(), NAN, {static_cast<float>(2 * std::abs(detector.first_loss()) + 1)}};
  // A spike that barely passed the limit still counts as repeated if it is half as high.
  const double threshold =
      spike.diverged ? 1 : std::min(severity(spike.loss, spike.grad_norm, normal) / 2, 1.0);
  const auto spikes = [&](const Trial& trial) {
    return severity(trial.loss, trial.grad_norm, normal) >= threshold;
  };
  const Precision bf16("bf16"), fp32("fp32");
  const Trial wider = repeat(suspects.batch, &bf16), exact = repeat(suspects.batch, &fp32);
  std::string evidence =
      fmt::format("The same step has {} in BF16, and {} in FP32.", wider.describe(), exact.describe());
  std::string sign, remedy;
  if (!spikes(exact)) {
    spike.cause = "format";
    sign = blame_format(own, spike);
    const float loss_scale = trainer.control.read_state().loss_scale;
    if (spike.diverged && loss_scale > 1 && !spikes({own.loss, exact.grad_norm, {}})) {
      remedy = message(
          "The loss is normal, but the gradients overflow, and the loss scale is still {}. Try a lower "
          "`loss_scale.initial`, or a higher `max_skips_in_a_row`.",
          loss_scale);
    } else if (spikes(wider)) {
      remedy = "BF16 does not cure it, so try fp32.";
    } else {
      remedy = message("Try a `precision` with more range{}.",
                       sign.empty() ? "" : message(", or `exclude` that layer"));
    }
  } else {
    const Trial healthy = repeat(suspects.healthy_batch, &fp32);
    evidence += fmt::format(" Another batch has {} in FP32.", healthy.describe());
    spike.cause = spikes(healthy) ? "optimizer" : "batch";
    sign = spikes(healthy) ? blame_optimizer(healthy, spike) : blame_batch(exact, healthy, spike);
    if (spikes(healthy)) {
      remedy =
          suspects.rolls_back
              ? message("If this recurs, try a lower `lr`.")
              : message("The weights are damaged already, so go back with `from_step` and try a lower `lr`.");
    } else if (!suspects.rolls_back) {
      remedy = message("If the run does not recover, go back with `from_step` and `skip_batches`.");
    }
  }
  spike.verdict = fmt::format("The likely cause is the {}. {}",
                              spike.cause == "optimizer" ? "optimiser" : spike.cause, evidence);
  if (!spike.layer.empty()) spike.verdict += fmt::format(" It began in {}{}.", spike.layer, sign);
  if (!spike.places.empty()) {
    const std::span<const std::string> worst(spike.places.data(),
                                             std::min(spike.places.size(), kPlacesInWords));
    spike.verdict += fmt::format(" The batch's worst samples are at {}.", fmt::join(worst, "; "));
  }
  if (!remedy.empty()) spike.verdict += " " + remedy;
  return own.layers;
}

}  // namespace analysis
}  // namespace mantissa
