#pragma once

#include "core/quant_spec.h"
#include "core/tensor.h"

namespace mantissa {

// A matrix in any number format, and so every operand of a GEMM.
//
// Packed elements lie row by row as a little-endian bit stream (the first FP4 value is the low nibble),
// each row padded with zero codes. Wider elements are a plain tensor of the dtype that holds them.
struct QuantizedTensor {
  static constexpr int64_t kRowPadding = 32;  // elements

  QuantSpec spec;
  int64_t rows = 0;
  int64_t columns = 0;
  Tensor codes;
  Tensor block_scales;  // one per block, row-major; bytes for E8M0 and E4M3
  Tensor tensor_scale;  // an FP32 scalar
  Tensor zero_points;   // FP32, one per block

  static QuantizedTensor empty(const QuantSpec& spec, int64_t rows, int64_t columns, Device device);
  // A floating tensor as it is, sharing its elements.
  static QuantizedTensor plain(const Tensor& tensor);

  bool defined() const { return codes.defined(); }
  // The block's extent in this matrix: at least 1, and no more than the axis.
  BlockShape block() const;
  int64_t bytes() const;
  // A view of some rows. `first` starts a block, unless one block spans all rows.
  QuantizedTensor slice(int64_t first, int64_t count) const;
  QuantizedTensor to(Device device) const;
};

}  // namespace mantissa
