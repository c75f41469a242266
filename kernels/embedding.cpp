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

void embed_backward(const Tensor& gradient, const Tensor& ids, const Tensor& table_gradient) {
  require_tensor("embedding", ids, DType::int32, ids.elements());
  require_tensor("embedding", table_gradient, DType::fp32, table_gradient.elements());
  require_floating("embedding", gradient, ids.shape().appended(table_gradient.columns()));
  launch<EmbeddingKernels>("embedding backward", gradient, ids, table_gradient)
      ->backward(gradient, ids, table_gradient);
}

}  // namespace mantissa::kernels
