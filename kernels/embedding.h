#pragma once

#include "core/quantized_tensor.h"

namespace mantissa::kernels {

// Looks up the rows of `table` at the int32 `ids`, in `dtype`. An id outside the table is an error, which a
// GPU reports when the host next waits for it.
Tensor embed(const Tensor& table, const Tensor& ids, DType dtype = DType::fp32);
// The same for a packed table, none of whose blocks spans several rows. Only the chosen rows are dequantised.
Tensor embed(const QuantizedTensor& table, const Tensor& ids, DType dtype = DType::fp32);

// Adds each row of `gradient` to its id's row of the FP32 `table_gradient`, in the order of the ids.
void embed_backward(const Tensor& gradient, const Tensor& ids, const Tensor& table_gradient,
                    bool skips_negative_ids = false);

// For each row of the int32 `ids`, sums the rows of `table` that it names, in FP32 and in that order. A
// negative id names none. The optional FP32 `weights`, one for each id, multiply the rows.
Tensor sum_rows(const Tensor& table, const Tensor& ids, const Tensor& weights, DType dtype);
// The gradient of those weights, given that of the sums: each named row's dot product with its sum's
// `gradient`.
Tensor dot_rows(const Tensor& table, const Tensor& ids, const Tensor& gradient);

class EmbeddingKernels {
 public:
  static const EmbeddingKernels& cpu();
  static const EmbeddingKernels& cuda();
  virtual ~EmbeddingKernels() = default;

  virtual void forward(const Tensor& table, const Tensor& ids, const Tensor& out) const = 0;
  // Copies the chosen rows' bytes, whatever their dtype.
  virtual void copy_rows(const Tensor& table, const Tensor& ids, const Tensor& out) const = 0;
  virtual void backward(const Tensor& gradient, const Tensor& ids, const Tensor& table_gradient,
                        bool skips_negative_ids) const = 0;
  virtual void sum_rows(const Tensor& table, const Tensor& ids, const Tensor& weights,
                        const Tensor& out) const = 0;
  virtual void dot_rows(const Tensor& table, const Tensor& ids, const Tensor& gradient,
                        const Tensor& out) const = 0;
};

}  // namespace mantissa::kernels
