#pragma once

#include <optional>
#include <vector>

#include "core/tensor.h"

namespace mantissa {

// An upper-triangular R, as panels of columns. Each holds the rows down to the end of its diagonal block.
struct UpperFactor {
  static constexpr int64_t kPanel = 128;

  struct Panel {
    Tensor above;                 // on the device; undefined for the first
    std::vector<float> diagonal;  // on the host, row by row
    int64_t first = 0, width = 0;
  };

  std::vector<Panel> panels;

  // With R·Rᵀ = matrix + ridge·I. Empty if that is not positive definite in FP32.
  static std::optional<UpperFactor> of(const Tensor& matrix, double ridge);
};

}  // namespace mantissa
