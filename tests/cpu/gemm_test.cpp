#include "kernels/gemm.h"

#include "kernels/cpu/gemm_route.h"
#include "kernels/cpu/onednn_gemm.h"
#include "kernels/threads.h"
#include "tests/support/gemm_check.h"
#include "tests/support/instruction_sets.h"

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

}  // namespace
}  // namespace mantissa::test
