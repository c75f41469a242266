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
  if (out.elements() == 0) return;
  const Work work(options.transpose_a ? "gemm, transposed left"
                                      : (options.transpose_b ? "gemm, transposed right" : "gemm"),
                  2 * static_cast<double>(out.elements()) * static_cast<double>(left[1]));
  launch<GemmKernels>(work, out, a.codes, b.codes, options.bias)->gemm(a, b, out, options);
}

bool exact_in_bf16(const QuantSpec& spec) {
  constexpr int kSignificantBits = 8;
  const ElementFormat& element = spec.element;
  if (element.kind == ElementFormat::Kind::codebook || spec.block_scale == BlockScale::fp32) return false;
  const int bits =
      element.kind == ElementFormat::Kind::integer ? element.bits - 1 : element.mantissa_bits + 1;
  return bits + (spec.block_scale == BlockScale::e4m3 ? 4 : 0) <= kSignificantBits;
}

std::string gemm_path(const QuantSpec& a, const QuantSpec& b, Device device) {
  return backend<GemmKernels>(device).path(a, b);
}

}  // namespace mantissa::kernels
