#pragma once

#include <optional>
#include <span>
#include <vector>

#include "core/quantized_tensor.h"

namespace mantissa {

// A linear layer's quantised weight as it is deployed, together with the format of the layer's input.
struct PackedWeight {
  // The weight's columns for some of the input channels, in a format of their own.
  struct Piece {
    QuantizedTensor matrix;
    std::optional<QuantSpec> input{};
    // An optional static scale, as the multiplier from values to elements. Without it, each input is scaled
    // dynamically.
    Tensor input_multiplier{};
    Tensor channels{};  // int32 indices; undefined means all channels, in order
    float input_offset =
        0;  // for a static scale with a zero point: added to the input before rounding, and then subtracted
  };

  std::vector<Piece> pieces;
  Tensor input_gains{};  // optional, FP32: a factor for each input channel, applied before quantising

  // Writes x·Wᵀ + bias. `batch_invariant` is as in `PrecisionState`.
  void multiply(const Tensor& x, const Tensor& bias, const Tensor& non_finite, const Tensor& out,
                bool batch_invariant = false) const;
  // The equivalent weight of a plain linear layer, ignoring the quantisation of the input. It stays quantised
  // if there are no `channels` or `input_gains` to fold in.
  QuantizedTensor matrix() const;
  // Whether the only piece's matrix is the layer's weight as it stands.
  bool is_one_matrix() const {
    return pieces.size() == 1 && !pieces[0].channels.defined() && !input_gains.defined();
  }

  int64_t bytes() const;
  PackedWeight to(Device device) const;
};

// For a packed matrix on the CPU, each block's scale times the tensor's. It is [1, 1] if there are no blocks.
Tensor scales_in_fp32(const QuantizedTensor& matrix);

// The rows of several matrices on the CPU, one below the other. If their scales do not line up, the result
// has FP32 scales for smaller blocks. If their elements differ, it is plain FP32.
QuantizedTensor stacked(std::span<const QuantizedTensor> parts);

// The columns of `matrix` at the int32 `indices`, in FP32.
Tensor select_columns(const Tensor& matrix, const Tensor& indices);

// Prepares an operand for a GPU's tensor cores, which take no scaled integers. If `compute` has 16 bits, the
// matrix is dequantised to it, as serving engines do, unless `compute` is BF16 and holds its values exactly.
// On the CPU or in FP32, the matrix is returned unchanged.
QuantizedTensor for_tensor_cores(const QuantizedTensor& matrix, DType compute);

// Some rows and columns of a packed matrix on the CPU, with every value unchanged. Where the selection cuts
// through blocks, the result has smaller blocks that repeat their scales.
QuantizedTensor select(const QuantizedTensor& matrix, std::span<const int64_t> rows,
                       std::span<const int64_t> columns);

}  // namespace mantissa
