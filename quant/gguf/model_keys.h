#pragma once

#include "models/transformer_config.h"
#include "quant/gguf/container.h"

namespace mantissa::gguf {

// Throws for a model that llama.cpp would not run as Mantissa does, and returns notes on what it changes.
std::vector<std::string> add_architecture(const TransformerConfig& config, Metadata& metadata);

// The tensors in which llama.cpp takes a divisor for each of RoPE's frequencies, if the model's scaling needs
// any.
std::vector<TensorEntry> rope_tensors(const TransformerConfig& config);

}  // namespace mantissa::gguf
