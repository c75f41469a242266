#include "tests/support/gemm_check.h"

#include <array>

#include "kernels/gemm.h"
#include "kernels/layout.h"
#include "kernels/quantize.h"
#include "tests/support/reference_formats.h"

namespace mantissa::test {

void check_product(const std::string& left, const std::string& right, const Shape& sizes) {
  SCOPED_TRACE(left + " by " + right + ", " + to_string(sizes));
  const Tensor a = random_tensor({sizes[0], sizes[2]}, 1);
  const Tensor b = random_tensor({sizes[1], sizes[2]}, 2);
  // The biases are small multiples of 1/16, which every output dtype holds exactly.
  std::vector<float> biases(sizes[1]);
  for (size_t i = 0; i < biases.size(); ++i) biases[i] = static_cast<float>(i * 7 % 61) / 16 - 2;
  const Tensor bias = tensor_of({sizes[1]}, biases);
  const Tensor earlier = random_tensor({sizes[0], sizes[1]}, 4);
  const Doubles product =
      dot_rows(reference_cast(Matrix::of(a), left), reference_cast(Matrix::of(b), right)).values;
  Doubles biased = product;
  Doubles accumulated = doubles(earlier);
  for (size_t i = 0; i < product.size(); ++i) {
    biased[i] += biases[i % sizes[1]];
    accumulated[i] += product[i];
  }
  for (const int layout : {0, 1, 2, 3}) {
    const bool turn_a = layout % 2 == 1;
    const bool turn_b = layout / 2 == 1;
    const QuantizedTensor x = gemm_operand(a, left, turn_a);
    const QuantizedTensor y = gemm_operand(b, right, !turn_b);
    const Tensor sums = earlier.clone();
    kernels::gemm(x, y, sums, {.transpose_a = turn_a, .transpose_b = turn_b, .accumulate = true});
    EXPECT_TRUE(close(sums, accumulated, gemm_tolerance(DType::fp32, left))) << "layout " << layout;
    const Tensor out = blank(sums.shape(), std::array{DType::fp32, DType::bf16, DType::fp16}[layout % 3]);
    kernels::gemm(x, y, out, {.transpose_a = turn_a, .transpose_b = turn_b, .bias = bias});
    EXPECT_TRUE(close(out, biased, gemm_tolerance(out.dtype(), left))) << "layout " << layout;
  }
}

QuantizedTensor gemm_operand(const Tensor& rows, const std::string& format, bool stored_transposed) {
  const QuantSpec spec = format_named(format);
  return stored_transposed ? kernels::quantize(kernels::transpose(rows, 0, 1), spec.transposed())
                           : kernels::quantize(rows, spec);
}

void check_every_product() {
  for (const auto& [name, spec] : known_formats()) {
    check_product(std::string(name), std::string(name), {13, 70, 150});
    for (const int64_t depth : {150, 256})
      check_product("fp32", std::string(name), {1, 21, depth});  // one row, as in generation
  }
  for (const Shape& sizes : {Shape{1, 1, 1}, Shape{1, 67, 5}, Shape{35, 1, 9}, Shape{7, 5, 1},
                             Shape{33, 90, 801}, Shape{1600, 9, 40}, Shape{5, 1100, 33}}) {
    check_product("fp32", "fp32", sizes);
    check_product("bf16", "bf16", sizes);
    check_product("mxfp6-e3m2", "mxfp4", sizes);
  }
}

}  // namespace mantissa::test
