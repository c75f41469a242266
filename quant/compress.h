#pragma once

#include <optional>
#include <string>
#include <vector>

#include "core/progress.h"
#include "data/batch.h"
#include "models/layer_formats.h"
#include "models/transformer.h"

namespace mantissa {

// How weights are quantised. Every method except `rtn` (round to nearest) needs calibration.
enum class CompressMethod : uint8_t { rtn, gptq, awq, smoothquant, atom, yaqa };
// How 2:4 pruning chooses the two weights in every four to zero. `wanda` and `sparsegpt` need calibration.
enum class Pruning : uint8_t { none, magnitude, wanda, sparsegpt };

CompressMethod method_named(std::string_view name);
Pruning pruning_named(std::string_view name);

struct CompressOptions {
  LayerFormats formats{};  // a layer whose weight format is wider than 8 bits is only pruned
  CompressMethod method = CompressMethod::rtn;
  Pruning pruning = Pruning::none;
  Batches calibration{};  // only the inputs are read

  double damping = 0.01;              // for GPTQ and SparseGPT, as a share of the inputs' mean square
  bool activation_order = true;       // GPTQ rounds the channels with the largest inputs first
  std::optional<double> smoothing{};  // SmoothQuant's α; by default each layer's best, or no smoothing
  int64_t outliers = 128;             // Atom's INT8 channels, capped at a quarter of a layer's inputs

  Device device = Device::cpu;
  Progress progress{};
  // If set, the head and the token embedding are packed too, by rounding to nearest.
  std::optional<LayerFormat> head{};

  bool needs_calibration() const;
  // Throws if the method, the formats and the settings do not go together.
  void validate() const;
};

struct LayerReport {
  std::string layer;
  int64_t weights = 0;
  int64_t bytes = 0;
  // Relative errors (the error's norm over the exact tensor's norm) of the weights and, with calibration, of
  // the layer's output for unquantised inputs.
  double weight_error = 0;
  std::optional<double> output_error{};
  std::vector<std::string> fallbacks{};
};

// Freezes the model and compresses the layers in `options.formats`, block by block. Each block is calibrated
// on the output of the compressed blocks before it. If the model is loaded but not yet initialised, only one
// block at a time is held unpacked. YAQA instead goes from the last block to the first, calibrates on the
// original model, and holds all of it. The model must be neither sharded nor split by tensor parallelism.
std::vector<LayerReport> compress(LanguageModel& model, const CompressOptions& options);

}  // namespace mantissa
