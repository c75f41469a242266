#include "kernels/reduce.h"

#include "kernels/backend.h"

namespace mantissa::kernels {

Tensor sum(const Tensor& x, int axis) {
  require_floating("sum", x);
  const Shape& shape = x.shape();
  axis = shape.resolve(axis);
  Tensor out = Tensor::empty(shape.without(axis), DType::fp32, x.device());
  const Shape folded{shape.product(0, axis), shape[axis], shape.product(axis + 1, shape.rank())};
  launch<ReduceKernels>("sum", x, out)->sum(x.reshape(folded), out, false);
  return out;
}

void add_rows_to(const Tensor& x, const Tensor& total) {
  require_floating("sum", x);
  require_tensor("sum", total, DType::fp32, x.columns());
  launch<ReduceKernels>("sum", x, total)->sum(x.reshape({1, x.rows(), x.columns()}), total, true);
}

Tensor sum_of_squares(const Tensor& x) {
  require_floating("sum of squares", x);
  Tensor out = Tensor::empty({}, DType::fp32, x.device());
  launch<ReduceKernels>("sum of squares", x)->sum_of_squares(x, out);
  return out;
}

Tensor amax(const Tensor& x) {
  require_floating("amax", x);
  Tensor out = Tensor::empty({}, DType::fp32, x.device());
  launch<ReduceKernels>("amax", x)->amax(x, out);
  return out;
}

}  // namespace mantissa::kernels
