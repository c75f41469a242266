#pragma once

#include <vector>

#include "quant/compensation.h"

namespace mantissa {

// 2:4 sparsity: two zeros in every four neighbours along a row. A shorter rest stays dense.

// Keeps the largest magnitudes, each taken times its channel's importance.
Tensor prune_by_score(const Tensor& weights, const std::vector<float>& importance);
// SparseGPT. The compensation must take the channels in their own order.
Tensor prune_and_compensate(const Tensor& weights, const Compensation& compensation);

bool is_pruned(const Tensor& weights);

}  // namespace mantissa
