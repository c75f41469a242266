#pragma once

#include "autograd/precision.h"
#include "core/device.h"
#include "nn/transformer_config.h"

namespace mantissa::cli {

// Bytes on one rank, from the sizes alone, for passes of `tokens` tokens.
struct MemoryEstimate {
  double model;        // weights in every form, and when training their gradients and moments
  double activations;  // of one pass

  double total() const { return model + activations; }
};

MemoryEstimate estimate_training(const TransformerConfig& config, const Precision& precision, double tokens,
                                 Device device);
MemoryEstimate estimate_evaluation(const TransformerConfig& config, const Precision& precision, double tokens,
                                   Device device);

}  // namespace mantissa::cli
