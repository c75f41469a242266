#include "kernels/gemm.h"

#include <oneapi/dnnl/dnnl.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <random>
#include <sstream>

#include "kernels/cpu/gemm_route.h"
#include "kernels/cpu/integer_gemm.h"
#include "kernels/cpu/onednn_gemm.h"
#include "kernels/quantize.h"
#include "kernels/threads.h"
#include "tests/support/gemm_check.h"
#include "tests/support/instruction_sets.h"
#include "tests/support/reference_formats.h"

namespace mantissa::test {
namespace {

using cpu::GemmRoute;

MANTISSA_KERNEL_SUITE(CpuGemm);

void check_route(GemmRoute route) {
  cpu::force_gemm_route(route);
  check_every_product();
}

TEST_P(CpuGemm, OurKernelMatchesTheReferenceInEveryFormatAndLayout) { check_route(GemmRoute::own_fp32); }

TEST_P(CpuGemm, OneDnnMatchesTheReferenceInFp32) { check_route(GemmRoute::onednn_fp32); }

TEST_P(CpuGemm, OneDnnMatchesTheReferenceInBf16) {
  if (!cpu::onednn_multiplies(DType::bf16)) GTEST_SKIP() << "oneDNN multiplies BF16 only with AVX-512";
  check_route(GemmRoute::onednn_bf16);
}

TEST(IntegerGemm, MatchesTheReferenceInEveryLayout) {
  if (!cpu::has_byte_products()) GTEST_SKIP() << "this processor has no AVX-512 VNNI";
  cpu::force_gemm_route(GemmRoute::own_integers);
  for (const auto& [left, right] :
       {std::pair("mxfp6-e2m3", "mxfp4"), {"mxfp4", "mxfp6-e2m3"}, {"nvfp4", "nvfp4"}}) {
    EXPECT_TRUE(mentions(kernels::gemm_path(format_named(left), format_named(right), Device::cpu), {"VNNI"}));
    for (const Shape& sizes : {Shape{2, 1, 1}, Shape{7, 5, 3}, Shape{16, 32, 64}, Shape{33, 90, 801},
                               Shape{2100, 9, 40}, Shape{5, 1100, 97}})
      check_product(left, right, sizes);
  }
  EXPECT_FALSE(cpu::multiply_as_integers(format_named("mxfp6-e3m2"), format_named("mxfp4")));
  EXPECT_FALSE(cpu::multiply_as_integers(format_named("nvfp4"), format_named("mxfp4")));
  const Tensor x = random_tensor({2, 64}, 1), out = zeros({2, 2});
  set(x, 70, NAN);
  const QuantizedTensor codes = kernels::quantize(x, format_named("mxfp4"));
  kernels::gemm(codes, codes, out, {.transpose_b = true});
  EXPECT_TRUE(std::isfinite(doubles(out)[0]) && std::isnan(doubles(out)[1]) && std::isnan(doubles(out)[2]));
  cpu::force_gemm_route(std::nullopt);
}

TEST_P(CpuGemm, OurKernelGivesTheSameBitsOnAnyNumberOfThreads) {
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

// Returns GEMM sizes as rows, columns and depth: sizes that crash oneDNN on AMX, sizes that end in a partial
// tile or slab, and random sizes.
std::vector<Shape> many_sizes() {
  std::vector<Shape> sizes{{65, 36, 63},  {36, 63, 65},  {63, 65, 36},  {65, 80, 127},
                           {32, 48, 191}, {529, 20, 63}, {16, 593, 95}, {17, 32, 2111}};
  std::mt19937 random(1);
  const auto draw = [&](unsigned most_sixteens) {
    const auto whole = static_cast<int64_t>(16 * (1 + random() % most_sixteens));
    return whole - std::array<int64_t, 4>{0, 0, 1, static_cast<int64_t>(random() % 16)}[random() % 4];
  };
  while (sizes.size() < 40) sizes.push_back({draw(6), draw(6), draw(16)});
  return sizes;
}

// A NaN at the start of the left operand's last row must spoil that row of the result, and no other.
void check_many_sizes(GemmRoute route) {
  cpu::force_gemm_route(route);
  for (unsigned seed = 0; const Shape& sizes : many_sizes()) {
    const Tensor a = random_tensor({sizes[0], sizes[2]}, ++seed);
    const Tensor b = random_tensor({sizes[1], sizes[2]}, ++seed);
    Doubles expected =
        dot_rows(reference_cast(Matrix::of(a), "bf16"), reference_cast(Matrix::of(b), "bf16")).values;
    const int64_t clean = (sizes[0] - 1) * sizes[1];
    expected.resize(clean);
    set(a, (sizes[0] - 1) * sizes[2], NAN);
    for (const int layout : {0, 1, 2, 3}) {
      SCOPED_TRACE(to_string(sizes) + " in layout " + std::to_string(layout));
      const bool turn_a = layout % 2 == 1;
      const bool turn_b = layout / 2 == 1;
      const Tensor out = zeros({sizes[0], sizes[1]});
      kernels::gemm(gemm_operand(a, "bf16", turn_a), gemm_operand(b, "bf16", !turn_b), out,
                    {.transpose_a = turn_a, .transpose_b = turn_b});
      const Doubles found = doubles(out);
      EXPECT_TRUE(close(Doubles(found.begin(), found.begin() + clean), expected,
                        gemm_tolerance(DType::fp32, "bf16")));
      EXPECT_TRUE(std::all_of(found.begin() + clean, found.end(), [](double x) { return std::isnan(x); }));
    }
  }
  cpu::force_gemm_route(std::nullopt);
}

TEST_P(CpuGemm, OurKernelMatchesTheReferenceOnManyShapes) { check_many_sizes(GemmRoute::own_fp32); }

TEST(OneDnn, MatchesTheReferenceOnManyShapesInFp32) { check_many_sizes(GemmRoute::onednn_fp32); }

TEST(OneDnn, MatchesTheReferenceOnManyShapesInBf16) {
  if (!cpu::onednn_multiplies(DType::bf16)) GTEST_SKIP() << "oneDNN multiplies BF16 only with AVX-512";
  check_many_sizes(GemmRoute::onednn_bf16);
}

// The test reads the shapes from oneDNN's verbose log, so it needs no AMX hardware.
TEST(OneDnn, OnAmxGetsOnlyWholeTilesAndStillMatchesTheReference) {
  if (!cpu::onednn_multiplies(DType::bf16)) GTEST_SKIP() << "oneDNN multiplies BF16 only with AVX-512";
  ASSERT_EQ(dnnl_set_verbose(1), dnnl_success);
  testing::internal::CaptureStdout();
  cpu::force_amx_padding(cpu::bf16_instructions() != "AMX");
  check_many_sizes(GemmRoute::onednn_bf16);
  cpu::force_amx_padding(false);
  dnnl_set_verbose(0);
  std::istringstream log(testing::internal::GetCapturedStdout());
  ASSERT_FALSE(HasFailure()) << log.str();  // the captured output holds the failure messages
  size_t calls = 0;
  for (std::string line; std::getline(log, line);) {
    if (!mentions(line, {"exec,cpu,matmul"})) continue;
    // The line ends in ",MxK:KxN", perhaps the result's shape, and ",milliseconds".
    std::istringstream problem(line.substr(line.rfind(',', line.rfind(',') - 1) + 1));
    std::array<int64_t, 4> sizes{};
    for (int64_t& size : sizes) ASSERT_TRUE((problem >> size).ignore()) << line;
    ASSERT_TRUE(sizes[0] % 16 == 0 && sizes[1] % 32 == 0 && sizes[3] % 16 == 0) << line;
    ++calls;
  }
  EXPECT_GE(calls, 4 * many_sizes().size());
}

}  // namespace
}  // namespace mantissa::test
