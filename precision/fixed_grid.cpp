#include "precision/fixed_grid.h"

#include <cmath>
#include <limits>

#include "kernels/quantize.h"
#include "precision/packed_weight.h"

namespace mantissa {

FixedGrid::FixedGrid(QuantizedTensor matrix) : scales_(std::move(matrix)) { scales_.codes = {}; }

bool FixedGrid::suits(const QuantSpec& format) const {
  return format.element == scales_.spec.element && format.block_scale == scales_.spec.block_scale;
}

const FixedGrid::Placed& FixedGrid::placed_on(Device device) const {
  if (placed_.steps.defined() && placed_.steps.codes.device() == device) return placed_;
  const Tensor steps = scales_in_fp32(scales_);
  for (float& step : steps.floats())
    step = std::isfinite(1 / step) ? step : std::numeric_limits<float>::max();
  const Tensor ones = Tensor::empty({scales_.rows, scales_.columns}, DType::bf16);
  kernels::fill(ones, 1);
  QuantizedTensor spread = kernels::quantize(ones, {.element = integer(2, -2)});
  spread.spec.block = scales_.block_scales.defined()
                          ? scales_.spec.block
                          : BlockShape{BlockShape::kWholeAxis, BlockShape::kWholeAxis};
  spread.spec.block_scale = BlockScale::fp32;
  spread.block_scales = steps;
  placed_ = {scales_.to(device), spread.to(device), {}};
  if (scales_.zero_points.defined()) {
    placed_.offsets = placed_.steps;
    placed_.offsets.block_scales = placed_.scales.zero_points;
  }
  return placed_;
}

QuantizedTensor FixedGrid::round(const Tensor& values, const Tensor& non_finite) const {
  const Placed& grid = placed_on(values.device());
  const Tensor elements = kernels::dequantize(grid.steps);
  // Divide, as other tools do: multiplying by the reciprocal would round some ties the other way.
  kernels::binary(kernels::Binary::divide, values, elements, elements);
  if (grid.offsets.defined())
    kernels::binary(kernels::Binary::add, elements, kernels::dequantize(grid.offsets), elements);
  QuantizedTensor rounded = grid.scales;
  rounded.codes =
      kernels::quantize(elements, {.element = rounded.spec.element}, {.non_finite = non_finite}).codes;
  return rounded;
}

}  // namespace mantissa
