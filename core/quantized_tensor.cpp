#include "core/quantized_tensor.h"

#include <algorithm>

#include "core/check.h"
#include "core/host_device.h"

namespace mantissa {
namespace {

DType dtype_holding(const ElementFormat& element) {
  if (element == element_of(DType::bf16)) return DType::bf16;
  return element == element_of(DType::fp16) ? DType::fp16 : DType::fp32;
}

int64_t extent(int64_t block, int64_t axis) {
  return std::max<int64_t>(block == BlockShape::kWholeAxis ? axis : std::min(block, axis), 1);
}

}  // namespace

QuantizedTensor QuantizedTensor::empty(const QuantSpec& spec, int64_t rows, int64_t columns, Device device) {
  QuantizedTensor matrix{.spec = spec, .rows = rows, .columns = columns};
  if (spec.element.packed()) {
    matrix.codes =
        Tensor::empty({rows, round_up(columns, kRowPadding) * spec.element.bits / 8}, DType::u8, device);
  } else {
    matrix.codes = Tensor::empty({rows, columns}, dtype_holding(spec.element), device);
  }
  if (spec.block_scale != BlockScale::none) {
    const BlockShape block = matrix.block();
    matrix.block_scales =
        Tensor::empty({ceil_div(rows, block.rows), ceil_div(columns, block.columns)},
                      spec.block_scale == BlockScale::fp32 ? DType::fp32 : DType::u8, device);
  }
  if (spec.zero_point != ZeroPoint::none)
    matrix.zero_points = Tensor::empty(matrix.block_scales.shape(), DType::fp32, device);
  if (spec.tensor_scale != TensorScale::none) matrix.tensor_scale = Tensor::empty({}, DType::fp32, device);
  return matrix;
}

QuantizedTensor QuantizedTensor::plain(const Tensor& tensor) {
  require(is_floating(tensor.dtype()), "a matrix of {} is not floating-point", tensor.dtype());
  return {.spec = {.element = element_of(tensor.dtype())},
          .rows = tensor.rows(),
          .columns = tensor.columns(),
          .codes = tensor.matrix()};
}

BlockShape QuantizedTensor::block() const {
  return {extent(spec.block.rows, rows), extent(spec.block.columns, columns)};
}

QuantizedTensor QuantizedTensor::slice(int64_t first, int64_t count) const {
  QuantizedTensor view = *this;
  const int64_t height = block().rows;
  for (Tensor* per_block : {&view.block_scales, &view.zero_points}) {
    if (per_block->defined()) *per_block = per_block->slice(first / height, ceil_div(count, height));
  }
  view.codes = codes.slice(first, count);
  view.rows = count;
  return view;
}

QuantizedTensor QuantizedTensor::to(Device device) const {
  return {spec,
          rows,
          columns,
          codes.to(device),
          block_scales.to(device),
          tensor_scale.to(device),
          zero_points.to(device)};
}

int64_t QuantizedTensor::bytes() const {
  int64_t total = 0;
  for (const Tensor* part : {&codes, &block_scales, &tensor_scale, &zero_points})
    total += part->defined() ? part->bytes() : 0;
  return total;
}

}  // namespace mantissa
