#include "analysis/estimates/serving.h"

#include <algorithm>
#include <cmath>

#include "models/family.h"
#include "nn/paged_cache.h"

namespace mantissa::estimates {
namespace {

double seconds_for(double flops, double peak, double bytes, const GpuSheet& gpu) {
  return std::max(flops / peak, bytes / (gpu.memory * 1e9));
}

// The keys that a token attends to, over all layers.
double keys_seen(const TransformerConfig& model, int64_t context) {
  if (model.sliding_window == 0 || model.layers > TransformerConfig::kMaxLayers)
    return static_cast<double>(model.layers) * static_cast<double>(context);
  double keys = 0;
  for (int64_t layer = 0; layer < model.layers; ++layer) {
    const int64_t window = layer_spec(model, layer).attention.window;
    keys += static_cast<double>(window > 0 ? std::min(window, context) : context);
  }
  return keys;
}

void estimate(DecodingPass& pass, const TransformerConfig& model, double batch, int64_t context,
              const GpuSheet& gpu) {
  const Workload whole{model, {}};
  const QuantSpec weights = format_named(pass.weights), inputs = format_named(pass.activations);
  const double wide_peak = gpu.bf16 * 1e12,
               peak = inputs.element.packed() ? gpu.peak_for({{inputs}, {weights}}) : wide_peak;
  const auto product = [&](const Matrix& matrix, double rows, double weight, double input, double rate) {
    return seconds_for(2 * rows * matrix.elements(), rate,
                       matrix.elements() * weight + rows * (matrix.inputs * input + matrix.outputs * 2), gpu);
  };
  for (size_t index = 0; const Matrix& matrix : whole.block()) {
    // A pass reads only the experts that its tokens chose.
    const bool in_mlp = index++ >= 2;
    const double rows = batch * (in_mlp ? whole.mlp_runs() : 1),
                 read = in_mlp ? std::min(whole.mlps_held(), rows) : 1;
    pass.seconds += whole.layers() * read *
                    product(matrix, rows / read, bytes_per_value(weights, matrix.inputs),
                            bytes_per_value(inputs, matrix.inputs), peak);
  }
  const Heads heads = model.attention_heads();
  const double token = 2 * static_cast<double>(heads.key_columns()) *
                       bytes_per_value(cache_format_named(pass.kv_cache).spec.value_or(QuantSpec()),
                                       static_cast<double>(heads.size));
  const double keys = batch * keys_seen(model, context);
  pass.seconds +=
      product(whole.head(), batch, 2, 2, wide_peak) +
      seconds_for(4 * keys * static_cast<double>(heads.query_columns()), wide_peak, keys * token, gpu);
  pass.bytes = serving_in(weights, model, gpu).weight_bytes +
               batch * static_cast<double>(context) * whole.layers() * token;
  // A tenth is left for activations and workspaces.
  pass.fits = pass.bytes <= 0.9 * gpu.usable_gib * 0x1p30;
}

}  // namespace

std::vector<DecodingPass> decoding_passes(const TransformerConfig& model, int64_t batch, int64_t context,
                                          const GpuSheet& gpu) {
  std::vector<std::pair<const char*, const char*>> layers{{"bf16", "bf16"}, {"int8", "bf16"}};
  if (gpu.fp8 > 0) layers.emplace_back("fp8", "fp8");
  layers.emplace_back("int4", "bf16");
  if (gpu.fp4 > 0) layers.emplace_back("nvfp4", "nvfp4");
  std::vector<DecodingPass> passes;
  for (const auto& [weights, activations] : layers) {
    for (const char* cache : {"bf16", gpu.fp8 > 0 ? "fp8" : "int8", "fp4"})
      estimate(passes.emplace_back(DecodingPass{weights, activations, cache}), model,
               static_cast<double>(batch), context, gpu);
  }
  return passes;
}

std::optional<DecodingPass> recommended(std::span<const DecodingPass> passes) {
  for (const bool takes_four_bits : {false, true}) {
    std::vector<DecodingPass> allowed;
    std::ranges::copy_if(passes, std::back_inserter(allowed), [&](const DecodingPass& pass) {
      return pass.fits && (takes_four_bits || pass.kv_cache != "fp4");
    });
    if (allowed.empty()) continue;
    const double fastest = std::ranges::min(allowed, {}, &DecodingPass::seconds).seconds;
    return *std::ranges::find_if(allowed,
                                 [&](const DecodingPass& pass) { return pass.seconds <= 1.1 * fastest; });
  }
  return {};
}

Serving serving_in(const QuantSpec& format, const TransformerConfig& model, const GpuSheet& gpu) {
  const Workload whole{model, {}};
  const Heads heads = model.attention_heads();
  const double weight = bytes_per_value(format, whole.width());
  const double wide = std::max(weight, 2.0);
  const double blocks = whole.layers() * whole.block_elements();
  Serving serving{blocks * weight + (whole.elements() - blocks) * wide,
                  2 * whole.layers() * static_cast<double>(heads.key_columns()) *
                      bytes_per_value(format, static_cast<double>(heads.size))};

  const double peak = format.element.packed() ? std::max(gpu.peak_for({{format}, {format}}), gpu.bf16 * 1e12)
                                              : gpu.peak_for({{format}, {format}});
  const Matrix matrix = whole.block()[2];
  const double activation = peak > gpu.bf16 * 1e12 ? weight : wide;
  // Each token adds to both times, and the weights only to the memory's.
  const double gain_per_token = 2 * matrix.elements() / peak -
                                (matrix.inputs * activation + matrix.outputs * wide) / (gpu.memory * 1e9);
  if (gain_per_token > 0)
    serving.compute_bound_batch = std::ceil(matrix.elements() * weight / (gpu.memory * 1e9) / gain_per_token *
                                            whole.mlps_held() / whole.mlp_runs());
  return serving;
}

}  // namespace mantissa::estimates
