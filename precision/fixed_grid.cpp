#include "precision/fixed_grid.h"

#include <cmath>
#include "kernels/quantize.h"
#include "precision/packed_weight.h"

namespace mantissa {

FixedGrid::FixedGrid(QuantizedTensor matrix) : scales_(std::move(matrix)) { scales_.codes = {}; }

bool FixedGrid::suits(const QuantSpec& format) const {
  return format.element == scales_.spec.element && format.block_scale == scales_.spec.block_scale;
}

const FixedGrid::Placed& FixedGrid::placed_on(Device device) const {
  if (placed_.multipliers.defined() && placed_.multipliers.codes.device() == device) return placed_;
  const Tensor inverses = scales_in_fp32(scales_);
  for (float& scale : inverses.floats()) scale = std::isfinite(1 / scale) ? 1 / scale : 0;
  const Tensor ones = Tensor::empty({scales_.rows, scales_.columns}, DType::bf16);
  kernels::fill(ones, 1);
  QuantizedTensor spread = kernels::quantize(ones, {.element = integer(2, -2)});
  spread.spec.block = scales_.block_scales.defined()
                          ? scales_.spec.block
                          : BlockShape{BlockShape::kWholeAxis, BlockShape::kWholeAxis};
  spread.spec.block_scale = BlockScale::fp32;
  spread.block_scales = inverses;
  placed_ = {scales_.to(device), spread.to(device), {}};
  if (scales_.zero_points.defined()) {
    placed_.offsets = placed_.multipliers;
    placed_.offsets.block_scales = placed_.scales.zero_points;
  }
  return placed_;
}

QuantizedTensor FixedGrid::round(const Tensor& values, const Tensor& non_finite) const {
  const Placed& grid = placed_on(values.device());
  const Tensor elements = kernels::dequantize(grid.multipliers);
  kernels::binary(kernels::Binary::multiply, values, elements, elements);
  if (grid.offsets.defined())
    kernels::binary(kernels::Binary::add, elements, kernels::dequantize(grid.offsets), elements);
  QuantizedTensor rounded = grid.scales;
  rounded.codes =
      kernels::quantize(elements, {.element = rounded.spec.element}, {.non_finite = non_finite}).codes;
  return rounded;
}

}  // namespace mantissa
