#include "kernels/embedding.h"

#include "kernels/backend.h"
#include "kernels/quantize.h"

namespace mantissa::kernels {

Tensor embed(const Tensor& table, const Tensor& ids, DType dtype) {
  require_floating("embedding", table);
  require_tensor("embedding", ids, DType::int32, ids.elements());
  Tensor out = Tensor::empty(ids.shape().appended(table.columns()), dtype, table.device());
  launch<EmbeddingKernels>("embedding", table, ids, out)->forward(table, ids, out);
  return out;
}

Tensor embed(const QuantizedTensor& table, const Tensor& ids, DType dtype) {
  require_tensor("embedding", ids, DType::int32, ids.elements());
  require(table.block().rows == 1, "embedding: the table's blocks span {} rows", table.block().rows);
  QuantizedTensor rows =
      QuantizedTensor::empty(table.spec, ids.elements(), table.columns, table.codes.device());
  rows.tensor_scale = table.tensor_scale;
  for (const auto array :
       {&QuantizedTensor::codes, &QuantizedTensor::block_scales, &QuantizedTensor::zero_points}) {
    if ((rows.*array).defined())
      launch<EmbeddingKernels>("embedding", rows.*array, ids)->copy_rows(table.*array, ids, rows.*array);
  }
  return dequantize(rows, dtype).reshape(ids.shape().appended(table.columns));
}

void embed_backward(const Tensor& gradient, const Tensor& ids, const Tensor& table_gradient,
                    bool skips_negative_ids) {
  require_tensor("embedding", ids, DType::int32, ids.elements());
  require_tensor("embedding", table_gradient, DType::fp32, table_gradient.elements());
  require_floating("embedding", gradient, ids.shape().appended(table_gradient.columns()));
  launch<EmbeddingKernels>("embedding backward", gradient, ids, table_gradient)
      ->backward(gradient, ids, table_gradient, skips_negative_ids);
}

Tensor sum_rows(const Tensor& table, const Tensor& ids, const Tensor& weights, DType dtype) {
  require_floating("sum_rows", table);
  require_tensor("sum_rows", ids, DType::int32, ids.elements());
  if (weights.defined()) require_tensor("sum_rows' weights", weights, DType::fp32, ids.elements());
  Tensor out = Tensor::empty({ids.rows(), table.columns()}, dtype, table.device());
  launch<EmbeddingKernels>("sum rows", table, ids, weights, out)->sum_rows(table, ids, weights, out);
  return out;
}

Tensor dot_rows(const Tensor& table, const Tensor& ids, const Tensor& gradient) {
  require_floating("dot_rows", table);
  require_tensor("dot_rows", ids, DType::int32, ids.elements());
  require_floating("dot_rows", gradient, {ids.rows(), table.columns()});
  Tensor out = empty_like(ids, DType::fp32);
  launch<EmbeddingKernels>("dot rows", table, ids, gradient, out)->dot_rows(table, ids, gradient, out);
  return out;
}

}  // namespace mantissa::kernels
