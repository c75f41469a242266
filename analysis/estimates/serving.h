#pragma once

#include <optional>
#include <vector>

#include "analysis/estimates/roofline.h"

namespace mantissa::estimates {

struct Serving {
  double weight_bytes;       // the blocks' matrices in the given format, the rest in 16 bits or more
  double cache_token_bytes;  // keys and values of one token in all layers
  // The batch size in tokens from which the MLP's first GEMM is compute-bound, or empty if it never is.
  std::optional<double> compute_bound_batch;
};

// Estimates the cost of serving `model` in `format`. Activations use the format too if the GPU multiplies it
// natively, and BF16 otherwise.
Serving serving_in(const QuantSpec& format, const TransformerConfig& model, const GpuSheet& gpu);

// One pass of decoding, in which each sequence of a batch gains a token.
struct DecodingPass {
  std::string_view weights, activations, kv_cache;  // the formats' names
  double seconds = 0;
  double bytes = 0;  // of the weights and the KV cache
  bool fits = false;
};

// The usual choices of formats on this GPU, for `batch` sequences of `context` tokens. The more faithful come
// first.
std::vector<DecodingPass> decoding_passes(const TransformerConfig& model, int64_t batch, int64_t context,
                                          const GpuSheet& gpu);
// The first that fits and is within a tenth of the fastest that does. It takes a 4-bit cache only if no other
// fits.
std::optional<DecodingPass> recommended(std::span<const DecodingPass> passes);

}  // namespace mantissa::estimates
