#pragma once

#include "core/tensor.h"
#include "models/transformer_config.h"

namespace mantissa {

// A model may turn its heads in several ways: Gemma 3's `sliding` layers have a base of their own, and
// longrope takes other factors for sequences that are `extended` beyond the original context.
enum class RopeVariant : uint8_t { usual, sliding, extended };

// The variant of all but Gemma 3's sliding layers, in a sequence of this length.
RopeVariant rope_variant_for(const TransformerConfig& config, int64_t length);

// Throws unless the config's RoPE settings are valid.
void validate_rope(const TransformerConfig& config);

// How many of a head's leading channels RoPE turns.
int64_t rotated_channels(const TransformerConfig& config);

// RoPE's frequency for each pair of those channels, in radians per position.
std::vector<double> rope_frequencies(const TransformerConfig& config,
                                     RopeVariant variant = RopeVariant::usual);

// Returns FP32 [positions, rotated channels], with each position's cosines followed by its sines. The angles
// are computed in double precision.
Tensor rope_table(const TransformerConfig& config, int64_t positions,
                  RopeVariant variant = RopeVariant::usual);

}  // namespace mantissa
