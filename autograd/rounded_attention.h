#pragma once

#include "autograd/var.h"
#include "kernels/attention.h"
#include "precision/precision.h"

namespace mantissa {

// Attention as separate GEMMs for each head of each sequence, with their operands rounded as `recipe` says.
// It measures what the formats do to training, and is much slower than the fused kernels.
Var rounded_attention(const Var& qkv, const kernels::AttentionSpec& spec, const AttentionRecipe& recipe);

}  // namespace mantissa
