#include "precision/packed_weight.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "core/scale_rules.h"
#include "kernels/embedding.h"
#include "kernels/gemm.h"
#include "kernels/layout.h"
#include "kernels/quantize.h"
#include "precision/row_scaling.h"

namespace mantissa {
namespace {

Tensor times_gains(const Tensor& matrix, const Tensor& gains) {
  if (!gains.defined()) return matrix;
  Tensor out = kernels::expand(gains, matrix.shape()).clone();
  kernels::binary(kernels::Binary::multiply, matrix, out, out);
  return out;
}

QuantizedTensor rounded_input(const PackedWeight::Piece& piece, const Tensor& x, const Tensor& non_finite,
                              bool batch_invariant) {
  if (!piece.input) return QuantizedTensor::plain(x);
  const kernels::QuantizeOptions options{.non_finite = non_finite, .multiplier = piece.input_multiplier};
  if (batch_invariant && couples_rows({*piece.input, options}))
    return quantize_rows_apart(x, {*piece.input, options});
  if (piece.input_offset == 0) return kernels::quantize(x, *piece.input, options);
  const Tensor offset = Tensor::scalar(piece.input_offset, x.device());
  const Tensor shifted = Tensor::empty(x.shape(), DType::fp32, x.device());
  kernels::binary(kernels::Binary::add, x, offset, shifted);
  kernels::binary(kernels::Binary::subtract,
                  kernels::dequantize(kernels::quantize(shifted, *piece.input, options)), offset, shifted);
  return QuantizedTensor::plain(shifted);
}

// The same values under FP32 scales for `block`, whose sides must divide those of the matrix's own blocks.
QuantizedTensor with_fp32_scales(const QuantizedTensor& matrix, BlockShape block, ZeroPoint zero_point) {
  QuantizedTensor out = QuantizedTensor::empty({.element = matrix.spec.element,
                                                .block = block,
                                                .block_scale = BlockScale::fp32,
                                                .zero_point = zero_point},
                                               matrix.rows, matrix.columns, Device::cpu);
  out.codes = matrix.codes;
  const Tensor scales = scales_in_fp32(matrix);
  const BlockShape own =
      matrix.block_scales.defined() ? matrix.block() : BlockShape{matrix.rows, matrix.columns};
  const int64_t across = out.block_scales.columns();
  for (int64_t at = 0; at < out.block_scales.elements(); ++at) {
    const int64_t from =
        at / across * block.rows / own.rows * scales.columns() + at % across * block.columns / own.columns;
    out.block_scales.data<float>()[at] = scales.data<float>()[from];
    if (out.zero_points.defined())
      out.zero_points.data<float>()[at] =
          matrix.zero_points.defined() ? matrix.zero_points.data<float>()[from] : 0;
  }
  return out;
}

// Whether the parts' codes and scales can be laid below each other as they are.
bool line_up(std::span<const QuantizedTensor> parts) {
  const QuantizedTensor& first = parts[0];
  return std::ranges::all_of(parts, [&](const QuantizedTensor& part) {
    return part.spec == first.spec && first.spec.block.rows >= 1 &&
           (&part == &parts.back() || part.rows % first.spec.block.rows == 0) &&
           (!first.tensor_scale.defined() || part.tensor_scale.item() == first.tensor_scale.item());
  });
}

// The parts with one format, whose blocks are single rows.
std::vector<QuantizedTensor> lined_up(std::span<const QuantizedTensor> parts) {
  const int64_t columns = parts[0].columns;
  int64_t group = 0;
  ZeroPoint zero_point = ZeroPoint::none;
  bool is_plain = !parts[0].spec.element.packed();
  for (const QuantizedTensor& part : parts) {
    if (part.block_scales.defined() && part.block().columns < columns)
      group = std::gcd(group, part.block().columns);
    zero_point = std::max(zero_point, part.spec.zero_point);
    is_plain |= part.spec.element != parts[0].spec.element;
  }
  std::vector<QuantizedTensor> alike(parts.size());
  std::ranges::transform(parts, alike.begin(), [&](const QuantizedTensor& part) {
    return is_plain ? QuantizedTensor::plain(kernels::dequantize(part))
                    : with_fp32_scales(part, {1, group}, zero_point);
  });
  return alike;
}

}  // namespace

void PackedWeight::multiply(const Tensor& x, const Tensor& bias, const Tensor& non_finite, const Tensor& out,
                            bool batch_invariant) const {
  const Tensor input = times_gains(x.matrix(), input_gains);
  const Tensor sums = pieces.size() > 1 ? Tensor::empty(out.shape(), DType::fp32, out.device()) : out;
  const auto operand = [&](const QuantizedTensor& matrix) {
    return x.rows() > (batch_invariant && pieces.size() == 1 ? kernels::kFewRows : 1)
               ? for_tensor_cores(matrix, out.dtype())
               : matrix;
  };
  for (const Piece& piece : pieces) {
    const Tensor own = piece.channels.defined() ? select_columns(input, piece.channels) : input;
    const QuantizedTensor rounded = rounded_input(piece, own, non_finite, batch_invariant);
    const bool first = &piece == pieces.data();
    kernels::gemm(operand(rounded), operand(piece.matrix), sums,
                  {.transpose_b = true,
                   .bias = first ? bias : Tensor(),
                   .accumulate = !first,
                   .batch_invariant = batch_invariant});
  }
  if (pieces.size() > 1) kernels::convert(sums, out);
}

QuantizedTensor PackedWeight::matrix() const {
  const QuantizedTensor& first = pieces[0].matrix;
  if (!pieces[0].channels.defined())
    return input_gains.defined()
               ? QuantizedTensor::plain(times_gains(kernels::dequantize(first), input_gains))
               : first;
  int64_t channels = 0;
  for (const Piece& piece : pieces) channels += piece.matrix.columns;
  const Tensor by_channel = Tensor::zeros({channels, first.rows}, DType::fp32, first.codes.device());
  for (const Piece& piece : pieces)
    kernels::embed_backward(kernels::transpose(kernels::dequantize(piece.matrix), 0, 1), piece.channels,
                            by_channel);
  return QuantizedTensor::plain(times_gains(kernels::transpose(by_channel, 0, 1), input_gains));
}

int64_t PackedWeight::bytes() const {
  const auto of = [](const Tensor& tensor) { return tensor.defined() ? tensor.bytes() : 0; };
  int64_t total = of(input_gains);
  for (const Piece& piece : pieces)
    total += piece.matrix.bytes() + of(piece.input_multiplier) + of(piece.channels);
  return total;
}

PackedWeight PackedWeight::to(Device device) const {
  PackedWeight moved{.input_gains = input_gains.to(device)};
  for (const Piece& piece : pieces)
    moved.pieces.push_back({piece.matrix.to(device), piece.input, piece.input_multiplier.to(device),
                            piece.channels.to(device), piece.input_offset});
  return moved;
}

Tensor scales_in_fp32(const QuantizedTensor& matrix) {
  const float whole = matrix.tensor_scale.defined() ? matrix.tensor_scale.item() : 1;
  if (!matrix.block_scales.defined()) return Tensor::from_floats({1, 1}, {whole});
  Tensor scales = Tensor::empty(matrix.block_scales.shape());
  for (int64_t at = 0; float& scale : scales.floats())
    scale = whole * read_block_scale(matrix.spec.block_scale, matrix.block_scales.data(), at++);
  return scales;
}

QuantizedTensor stacked(std::span<const QuantizedTensor> parts) {
  if (parts.size() == 1) return parts[0];
  const std::vector<QuantizedTensor> alike =
      line_up(parts) ? std::vector(parts.begin(), parts.end()) : lined_up(parts);
  int64_t rows = 0;
  for (const QuantizedTensor& part : alike) rows += part.rows;
  QuantizedTensor whole = QuantizedTensor::empty(alike[0].spec, rows, alike[0].columns, Device::cpu);
  whole.tensor_scale = alike[0].tensor_scale;
  for (int64_t first = 0; const QuantizedTensor& part : alike) {
    const QuantizedTensor place = whole.slice(std::exchange(first, first + part.rows), part.rows);
    for (const auto array :
         {&QuantizedTensor::codes, &QuantizedTensor::block_scales, &QuantizedTensor::zero_points}) {
      if ((place.*array).defined()) (place.*array).copy_from(part.*array);
    }
  }
  return whole;
}

Tensor select_columns(const Tensor& matrix, const Tensor& indices) {
  return kernels::transpose(kernels::embed(kernels::transpose(matrix, 0, 1), indices), 0, 1);
}

QuantizedTensor for_tensor_cores(const QuantizedTensor& matrix, DType compute) {
  const bool as_it_is = matrix.codes.device() == Device::cpu || compute == DType::fp32 ||
                        matrix.spec.element == element_of(compute) ||
                        (compute == DType::bf16 && kernels::exact_in_bf16(matrix.spec));
  return as_it_is ? matrix : QuantizedTensor::plain(kernels::dequantize(matrix, compute));
}

namespace {

// The largest divisor of `block` such that each group of that many `indices` lies within one block.
int64_t block_within(std::span<const int64_t> indices, int64_t block) {
  if (block == BlockShape::kWholeAxis) return block;
  for (size_t index = 1, size = block;; ++index) {
    if (index >= indices.size()) return static_cast<int64_t>(size);
    if (indices[index] / block != indices[index - 1] / block) size = std::gcd(size, index);
  }
}

}  // namespace

QuantizedTensor select(const QuantizedTensor& matrix, std::span<const int64_t> rows,
                       std::span<const int64_t> columns) {
  QuantSpec spec = matrix.spec;
  spec.block = {block_within(rows, spec.block.rows), block_within(columns, spec.block.columns)};
  QuantizedTensor out = QuantizedTensor::empty(spec, std::ssize(rows), std::ssize(columns), Device::cpu);
  out.tensor_scale = matrix.tensor_scale;
  out.codes.zero();
  const int bits = spec.element.bits;
  for (int64_t row = 0; row < out.rows; ++row) {
    const uint8_t* from = matrix.codes.data<uint8_t>() + rows[row] * matrix.codes.columns();
    uint8_t* to = out.codes.data<uint8_t>() + row * out.codes.columns();
    // Every width is a multiple of two bits, so no pair of bits crosses a byte.
    for (int64_t bit = 0; bit < out.columns * bits; bit += 2) {
      const int64_t source = columns[bit / bits] * bits + bit % bits;
      to[bit / 8] |= (from[source / 8] >> source % 8 & 3) << bit % 8;
    }
  }
  const BlockShape whole = matrix.block(), own = out.block();
  for (const auto per_block : {&QuantizedTensor::block_scales, &QuantizedTensor::zero_points}) {
    const Tensor &from = matrix.*per_block, &to = out.*per_block;
    const int64_t bytes = size_of(to.dtype());
    for (int64_t block = 0; to.defined() && block < to.elements(); ++block) {
      const int64_t row = rows[block / to.columns() * own.rows],
                    column = columns[block % to.columns() * own.columns];
      std::copy_n(from.data() + (row / whole.rows * from.columns() + column / whole.columns) * bytes, bytes,
                  to.data() + block * bytes);
    }
  }
  return out;
}

}  // namespace mantissa
