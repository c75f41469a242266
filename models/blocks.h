#pragma once

#include "models/transformer.h"

namespace mantissa {

// The standard deviation of a transformer's starting weights.
constexpr float kDeviation = 0.02F;

// Returns the config, unless it is invalid or too deep to build.
const TransformerConfig& checked(const TransformerConfig& config);

// A block whose MLP is a mixture of experts.
std::unique_ptr<DecoderLayer> make_block_with_experts(Module* parent, std::string_view name,
                                                      const TransformerConfig& config, int64_t index);

}  // namespace mantissa
