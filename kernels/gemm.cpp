#include "kernels/gemm.h"

#include "kernels/backend.h"

namespace mantissa::kernels {

void gemm(const QuantizedTensor& a, const QuantizedTensor& b, const Tensor& out, const GemmOptions& options) {
  require(a.defined() && b.defined(), "gemm: an operand is undefined");
  require_floating("gemm", out);
  const Shape left = options.transpose_a ? Shape{a.columns, a.rows} : Shape{a.rows, a.columns};
  const Shape right = options.transpose_b ? Shape{b.columns, b.rows} : Shape{b.rows, b.columns};
  require(left[1] == right[0] && left[1] > 0, "gemm: cannot multiply {} by {}", left, right);
  require(out.rows() == left[0] && out.columns() == right[1], "gemm: {} by {} does not give {}", left, right,
          out.shape());
  require(!options.accumulate || out.dtype() == DType::fp32, "gemm: sums are kept in fp32, not {}",
          out.dtype());
  if (options.bias.defined()) require_tensor("gemm", options.bias, DType::fp32, right[1]);
  if (out.elements() > 0) backend<GemmKernels>(out.device()).gemm(a, b, out, options);
}

std::string gemm_path(const QuantSpec& a, const QuantSpec& b, Device device) {
  return backend<GemmKernels>(device).path(a, b);
}

}  // namespace mantissa::kernels
