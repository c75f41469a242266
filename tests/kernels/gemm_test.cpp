#include "kernels/gemm.h"

#include <cmath>

#include <array>
#include "kernels/cpu/gemm_route.h"
#include "kernels/cpu/onednn_gemm.h"
#include "kernels/layout.h"
#include "kernels/quantize.h"
#include "kernels/threads.h"
#include "tests/support/instruction_sets.h"
#include "tests/support/reference_formats.h"

namespace mantissa::test {
namespace {

using cpu::GemmRoute;

MANTISSA_KERNEL_SUITE(Gemm);

// Blocks run along the summed axis, as in training.
QuantizedTensor operand(const Tensor& rows, const std::string& format, bool stored_transposed) {
  const QuantSpec spec = format_named(format);
  return stored_transposed ? kernels::quantize(kernels::transpose(rows, 0, 1), spec.transposed())
                           : kernels::quantize(rows, spec);
}

void check_product(const std::string& left, const std::string& right, const Shape& sizes) {
  SCOPED_TRACE(left + " by " + right + ", " + to_string(sizes));
  const Tensor a = random_tensor({sizes[0], sizes[2]}, 1);
  const Tensor b = random_tensor({sizes[1], sizes[2]}, 2);
  const Tensor bias = random_tensor({sizes[1]}, 3);
  const Tensor earlier = random_tensor({sizes[0], sizes[1]}, 4);
  const Doubles product =
      dot_rows(reference_cast(Matrix::of(a), left), reference_cast(Matrix::of(b), right)).values;
  Doubles biased = product;
  Doubles accumulated = product;
  for (size_t i = 0; i < product.size(); ++i) {
    biased[i] += bias.floats()[i % sizes[1]];
    accumulated[i] += earlier.floats()[i];
  }
  for (const int layout : {0, 1, 2, 3}) {
    const bool turn_a = layout % 2 == 1;
    const bool turn_b = layout / 2 == 1;
    const QuantizedTensor x = operand(a, left, turn_a);
    const QuantizedTensor y = operand(b, right, !turn_b);
    const Tensor sums = earlier.clone();
    kernels::gemm(x, y, sums, {.transpose_a = turn_a, .transpose_b = turn_b, .accumulate = true});
    EXPECT_TRUE(close(sums, accumulated, tolerance_of(DType::fp32))) << "layout " << layout;
    const Tensor out =
        Tensor::empty(sums.shape(), std::array{DType::fp32, DType::bf16, DType::fp16}[layout % 3]);
    kernels::gemm(x, y, out, {.transpose_a = turn_a, .transpose_b = turn_b, .bias = bias});
    EXPECT_TRUE(close(out, biased, tolerance_of(out.dtype()))) << "layout " << layout;
  }
}

void check_route(GemmRoute route) {
  cpu::force_gemm_route(route);
  for (const auto& [name, spec] : known_formats())
    check_product(std::string(name), std::string(name), {13, 70, 150});
  for (const Shape& sizes : {Shape{1, 1, 1}, Shape{1, 67, 5}, Shape{35, 1, 9}, Shape{7, 5, 1},
                             Shape{33, 90, 801}, Shape{1600, 9, 40}, Shape{5, 1100, 33}}) {
    check_product("fp32", "fp32", sizes);
    check_product("bf16", "bf16", sizes);
    check_product("mxfp6-e3m2", "mxfp4", sizes);
  }
}

TEST_P(Gemm, OurKernelMatchesTheReferenceInEveryFormatAndLayout) { check_route(GemmRoute::own_fp32); }

TEST_P(Gemm, OneDnnMatchesTheReferenceInFp32) { check_route(GemmRoute::onednn_fp32); }

TEST_P(Gemm, OneDnnMatchesTheReferenceInBf16) {
  if (!cpu::onednn_multiplies(DType::bf16)) GTEST_SKIP() << "oneDNN multiplies BF16 only with AVX-512";
  check_route(GemmRoute::onednn_bf16);
}

TEST_P(Gemm, OurKernelGivesTheSameBitsOnAnyNumberOfThreads) {
  cpu::force_gemm_route(GemmRoute::own_fp32);
  const auto a = QuantizedTensor::plain(random_tensor({900, 100}, 1));
  const auto b = QuantizedTensor::plain(random_tensor({900, 200}, 2));
  const auto product_on = [&, usual = thread_count()](int threads) {
    set_thread_count(threads);
    Tensor out = Tensor::empty({100, 200});
    kernels::gemm(a, b, out, {.transpose_a = true});
    set_thread_count(usual);
    return out;
  };
  EXPECT_TRUE(same_bits(product_on(5), product_on(1)));
}

TEST_P(Gemm, ANanReachesItsRowAndNoOther) {
  const Tensor a = random_tensor({3, 5}, 1);
  a.floats()[5] = NAN;
  for (const char* format : {"fp32", "bf16", "e4m3", "mxfp4"}) {
    const Tensor out = Tensor::empty({3, 2});
    kernels::gemm(operand(a, format, false), operand(random_tensor({2, 5}, 2), format, true), out);
    for (int i = 0; i < 6; ++i) EXPECT_EQ(std::isnan(out.floats()[i]), i / 2 == 1) << format;
  }
}

}  // namespace
}  // namespace mantissa::test
