#include "quant/grid.h"

#include "core/scale_rules.h"

namespace mantissa {

int64_t Grid::block_of(int64_t row, int64_t column) const {
  return row / block_.rows * blocks_in_row_ + column / block_.columns;
}

float Grid::scale(int64_t row, int64_t column) const {
  const float whole = matrix_.tensor_scale.defined() ? *matrix_.tensor_scale.data<float>() : 1;
  if (!matrix_.block_scales.defined()) return whole;
  return whole *
         read_block_scale(matrix_.spec.block_scale, matrix_.block_scales.data(), block_of(row, column));
}

float Grid::zero_point(int64_t row, int64_t column) const {
  return matrix_.zero_points.defined() ? matrix_.zero_points.data<float>()[block_of(row, column)] : 0;
}

uint32_t Grid::code(int64_t row, int64_t column) const {
  const int bits = matrix_.spec.element.bits;
  const int64_t shift = column * bits % 8;
  const uint8_t* bytes = matrix_.codes.data<uint8_t>() + row * row_bytes_ + column * bits / 8;
  return ((bytes[0] | (shift + bits > 8 ? bytes[1] << 8U : 0U)) >> shift) & ((1U << bits) - 1);
}

float Grid::set(int64_t row, int64_t column, float value) const {
  const ElementFormat& element = matrix_.spec.element;
  const float step = scale(row, column), zero = zero_point(row, column);
  const uint32_t nearest = encode(element, (step > 0 ? value / step : 0) + zero);
  const uint32_t flips = (nearest ^ code(row, column)) << (column * element.bits % 8);
  uint8_t* bytes = matrix_.codes.data<uint8_t>() + row * row_bytes_ + column * element.bits / 8;
  bytes[0] ^= flips & 0xFFU;
  if (flips > 0xFFU) bytes[1] ^= flips >> 8U;
  return (decode(element, nearest) - zero) * step;
}

}  // namespace mantissa
