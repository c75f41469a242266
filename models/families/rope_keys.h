#pragma once
// RoPE's keys in config.json. Version 4 of `transformers` has rope_theta and rope_scaling, and version 5
// joins them in rope_parameters.

#include "core/config_keys.h"
#include "models/transformer_config.h"

namespace mantissa {

struct RopeDefaults {
  double theta = 10000;
  std::optional<int64_t>
      original_context{};      // stands for an absent original_max_position_embeddings at the top
  bool only_longrope = false;  // whether the types su and yarn are older names of longrope
};

// Sets the base, the scaling and the rotary share of `config`, whose context must be known.
void read_rope(ConfigKeys& keys, const RopeDefaults& defaults, TransformerConfig& config);

// Uses version 4's keys, which version 5 reads too.
Json write_rope(const TransformerConfig& config);

}  // namespace mantissa
