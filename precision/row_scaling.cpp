#include "precision/row_scaling.h"

#include "core/scale_rules.h"
#include "kernels/indexing.h"
#include "kernels/layout.h"

namespace mantissa {
namespace {

bool scales_by_amax(const kernels::QuantizeRequest& cast) {
  return cast.spec.tensor_scale != TensorScale::none && !cast.options.multiplier.defined();
}

}  // namespace

bool couples_rows(const kernels::QuantizeRequest& cast) {
  return scales_by_amax(cast) || (cast.spec.block_scale != BlockScale::none && cast.spec.block.rows != 1) ||
         cast.options.rounding == Rounding::stochastic || cast.spec.scale_rule == ScaleRule::ms_eden;
}

QuantizedTensor quantize_rows_apart(const Tensor& x, kernels::QuantizeRequest cast) {
  using kernels::Binary;
  auto& [spec, options] = cast;
  options.rounding = Rounding::nearest_even;
  spec.block.rows = 1;
  if (spec.scale_rule == ScaleRule::ms_eden) spec.scale_rule = ScaleRule::floor;
  if (scales_by_amax(cast) && spec.block_scale == BlockScale::none)
    spec = {.element = spec.element, .block = {1, BlockShape::kWholeAxis}, .block_scale = BlockScale::fp32};
  if (!scales_by_amax(cast)) return kernels::quantize(x, spec, options);

  // No format has scales for both rows and blocks, so the rows are scaled around the cast.
  constexpr float kLeastAmax = 1e-30F;
  const Tensor values = kernels::converted(x.matrix(), DType::fp32),
               scaled = kernels::unary(kernels::Unary::abs, values);
  const Tensor of_rows = kernels::gather(scaled, 1, kernels::top_k(scaled, 1));
  kernels::binary(Binary::add, of_rows, Tensor::scalar(kLeastAmax, x.device()), of_rows);
  kernels::binary(Binary::divide, Tensor::scalar(tensor_target(spec), x.device()), of_rows, of_rows);
  const Tensor multipliers = kernels::expand(of_rows, values.shape());
  kernels::binary(Binary::multiply, values, multipliers, scaled);
  options.multiplier = Tensor::scalar(1, x.device());
  kernels::binary(Binary::divide, kernels::dequantize(kernels::quantize(scaled, spec, options)), multipliers,
                  scaled);
  return QuantizedTensor::plain(scaled);
}

}  // namespace mantissa
