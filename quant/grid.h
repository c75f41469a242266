#pragma once

#include <span>

#include "core/host_device.h"
#include "core/quantized_tensor.h"

namespace mantissa {

// The scales of a packed matrix on the CPU as a fixed grid, onto which its values can be rounded anew.
class Grid {
 public:
  explicit Grid(const QuantizedTensor& matrix) : matrix_(matrix), block_(matrix.block()) {}

  // What an element is multiplied by.
  float scale(int64_t row, int64_t column) const;
  float zero_point(int64_t row, int64_t column) const;
  uint32_t code(int64_t row, int64_t column) const;

  // Stores the nearest code, and returns its value. Different rows may be set at once.
  float set(int64_t row, int64_t column, float value) const;

 private:
  int64_t block_of(int64_t row, int64_t column) const;

  QuantizedTensor matrix_;
  BlockShape block_;
  int64_t row_bytes_ = matrix_.codes.columns();
  int64_t blocks_in_row_ = ceil_div(matrix_.columns, block_.columns);
};

}  // namespace mantissa
