#include "kernels/quantize.h"

#include <utility>

#include "kernels/asymmetric.h"
#include "kernels/backend.h"
#include "kernels/layout.h"
#include "kernels/reduce.h"

namespace mantissa::kernels {

namespace {

void check(const Tensor& x, const QuantSpec& spec, const QuantizeOptions& options) {
  spec.validate();
  options.rotation.validate();
  require(options.rotation.size == 1 || fuses_rotation(spec, x.device()),
          "quantize: rotate this tensor first");
  require(!is_fitted(spec.scale_rule) || options.rounding == Rounding::nearest_even,
          "quantize: the scale rule {} rounds the elements to nearest", name_of(spec.scale_rule));
  for (const Tensor* word : {&options.non_finite, &options.observed_amax}) {
    if (word->defined()) require_tensor("quantize", *word, DType::int32, 1);
  }
  if (options.multiplier.defined()) require_tensor("quantize", options.multiplier, DType::fp32, 1);
  require_one_device("quantize", x, options.non_finite, options.observed_amax, options.multiplier);
}

bool needs_amax(const QuantSpec& spec, const QuantizeOptions& options) {
  return spec.tensor_scale != TensorScale::none && !options.multiplier.defined() &&
         options.rotation.size == 1;
}

const char* name_of_cast(const Activated& x) {
  if (x.activation.is_none()) return "quantize";
  return x.gradient.defined() ? "quantize with activation backward" : "quantize with activation";
}

Orientations quantize_fused(Activated x, const QuantizeRequest* rowwise, const QuantizeRequest* columnwise,
                            Tensor column_sums) {
  Tensor largest;
  for (const QuantizeRequest* cast : {rowwise, columnwise}) {
    if (cast == nullptr) continue;
    check(x.x, cast->spec, cast->options);
    if (largest.defined() || !needs_amax(cast->spec, cast->options)) continue;
    x = {x.value(std::exchange(column_sums, {}))};
    largest = amax(x.x);
  }
  const int64_t rows = x.x.rows();
  const int64_t columns = Activated{x.x.matrix(), x.activation, x.gradient}.shape()[1];
  if (column_sums.defined()) require_tensor("quantize", column_sums, DType::fp32, columns);
  const Device device = x.x.device();
  Orientations out;
  if (rowwise != nullptr) out.rowwise = QuantizedTensor::empty(rowwise->spec, rows, columns, device);
  if (columnwise != nullptr)
    out.columnwise = {QuantizedTensor::empty(columnwise->spec.transposed(), columns, rows, device), true};
  const auto options_of = [](const QuantizeRequest* cast) {
    return cast != nullptr ? cast->options : QuantizeOptions();
  };
  launch<QuantizeKernels>(name_of_cast(x), x.x, x.gradient, out.rowwise.codes, out.rowwise.block_scales,
                          out.columnwise.matrix.codes, out.columnwise.matrix.block_scales, column_sums)
      ->quantize_fused(x, largest, options_of(rowwise), options_of(columnwise), out, column_sums);
  return out;
}

}  // namespace

bool fuses_rotation(const QuantSpec& spec, Device device) {
  return spec.element.packed() && spec.zero_point == ZeroPoint::none &&
         backend<QuantizeKernels>(device).rotates();
}

QuantizedTensor quantize(const Tensor& x, const QuantSpec& spec, const QuantizeOptions& options) {
  require_floating("quantize", x);
  if (spec.element == element_of(x.dtype())) return QuantizedTensor::plain(x);
  check(x, spec, options);
  QuantizedTensor out = QuantizedTensor::empty(spec, x.rows(), x.columns(), x.device());
  if (spec.zero_point == ZeroPoint::none) {
    const Tensor largest = needs_amax(spec, options) ? amax(x) : Tensor();
    launch<QuantizeKernels>("quantize", x, out.codes)->quantize(x, largest, options, out);
  } else {
    require(options.rounding == Rounding::nearest_even,
            "quantize: a format with a zero point rounds to nearest");
    launch<AsymmetricKernels>("quantize", x, out.codes)->quantize(x, options.non_finite, out);
  }
  return out;
}

Orientations quantize_both(const Activated& x, const QuantizeRequest* rowwise,
                           const QuantizeRequest* columnwise, const Tensor& column_sums) {
  require_floating("quantize", x.x);
  const auto& kernels = backend<QuantizeKernels>(x.x.device());
  const bool fuses_rowwise = rowwise == nullptr || kernels.fuses(rowwise->spec);
  const bool fuses_columnwise = columnwise == nullptr || kernels.fuses(columnwise->spec.transposed());
  if (fuses_rowwise && fuses_columnwise && (rowwise != nullptr || columnwise != nullptr))
    return quantize_fused(x, rowwise, columnwise, column_sums);

  const Tensor value = x.value(column_sums);
  Orientations out;
  if (rowwise != nullptr) out.rowwise = quantize(value, rowwise->spec, rowwise->options);
  if (columnwise == nullptr) return out;
  if (fuses_columnwise) {
    out.columnwise = quantize_fused({value}, nullptr, columnwise, {}).columnwise;
  } else {
    out.columnwise.matrix =
        columnwise == rowwise ? out.rowwise : quantize(value, columnwise->spec, columnwise->options);
  }
  return out;
}

ColumnwiseOperand as_columnwise(const QuantizedTensor& matrix) {
  if (!backend<QuantizeKernels>(matrix.codes.device()).fuses(matrix.spec)) return {matrix};
  return {{matrix.spec, matrix.columns, matrix.rows, transpose(matrix.codes, 0, 1), {}, matrix.tensor_scale},
          true};
}

Tensor dequantize(const QuantizedTensor& matrix, DType dtype) {
  require(matrix.defined() && is_floating(dtype), "dequantize: needs a matrix and a floating dtype");
  Tensor out = Tensor::empty({matrix.rows, matrix.columns}, dtype, matrix.codes.device());
  launch<QuantizeKernels>("dequantize", matrix.codes, out)->dequantize(matrix, out);
  return out;
}

void commit_scales(const DelayedScales& scales, int64_t position, const Tensor& loss_scales,
                   const Tensor& held) {
  const int64_t tensors = scales.history.rows();
  require_tensor("commit scales", scales.history, DType::fp32, scales.history.elements());
  require_tensor("commit scales", scales.observed, DType::int32, tensors);
  require_tensor("commit scales", scales.targets, DType::fp32, tensors);
  require_tensor("commit scales", scales.is_gradient, DType::int32, tensors);
  require_tensor("commit scales", scales.multipliers, DType::fp32, tensors);
  require_tensor("commit scales", loss_scales, DType::fp32, 2);
  require(position >= 0 && position < scales.history.columns(), "commit scales: {} is outside the history",
          position);
  launch<QuantizeKernels>("commit scales", loss_scales, scales.history, scales.observed, scales.targets,
                          scales.is_gradient, scales.multipliers)
      ->commit_scales(scales, position, loss_scales, held);
}

}  // namespace mantissa::kernels
