// Each test makes a mistake that a real GPU might hide for months, and checks that the emulator catches it.
#include "tests/emulator/device_code.h"
// The headers below contain device code, so they must come after device_code.h.
#include "core/cuda/stream.h"
#include "core/gpu.h"
#include "kernels/cuda/cublaslt.h"
#include "kernels/cuda/launch.h"
#include "kernels/elementwise.h"
#include "tests/support/expectations.h"

namespace mantissa::test {
namespace {

constexpr int kCount = 64;

__global__ void reverse_kernel(const float* in, float* out, bool with_barrier) {
  auto& staged = cuda::shared<std::array<float, kCount>>();
  staged[threadIdx.x] = in[threadIdx.x];
  if (with_barrier) __syncthreads();
  out[threadIdx.x] = staged[kCount - 1 - threadIdx.x];
}

// The first warp passes a value to the second without a barrier, which works only if the first warp runs
// first.
__global__ void lucky_kernel(float* out) {
  auto& message = cuda::shared<float>();
  if (threadIdx.x == 0) message = 1;
  if (threadIdx.x == cuda::kWarp) *out = message;
}

__global__ void divergent_kernel() {
  if (threadIdx.x < kCount - 1) __syncthreads();
}

__global__ void copy_kernel(const float* in, float* out, int count) {
  if (cuda::thread_number() < count) out[threadIdx.x] = in[threadIdx.x];
}

TEST(TheEmulator, CatchesAMissingBarrier) {
  const Tensor x = random_tensor({kCount}, 1);
  Doubles expected = doubles(x);
  std::ranges::reverse(expected);
  for (const bool with_barrier : {true, false}) {
    const Tensor out = blank({kCount});
    cuda::launch(reverse_kernel, {1, kCount}, x.data<float>(), out.data<float>(), with_barrier);
    EXPECT_EQ(static_cast<bool>(close(out, expected, 0)), with_barrier);
  }
}

TEST(TheEmulator, RunsWarpsInBothOrders) {
  const Tensor out = blank({2});
  for (const int turn : {0, 1}) cuda::launch(lucky_kernel, {1, kCount}, out.data<float>() + turn);
  EXPECT_EQ(doubles(out)[0], 1);
  EXPECT_TRUE(std::isnan(doubles(out)[1]));
}

void copy_elements(int count, int64_t from_elements, int64_t to_elements) {
  const Tensor from = zeros({from_elements});
  cuda::launch(copy_kernel, {1, 2 * kCount}, from.data<float>(), blank({to_elements}).data<float>(), count);
  synchronize(device());
}

TEST(TheEmulator, CatchesABarrierThatOneThreadSkips) {
  EXPECT_DEATH((cuda::launch(divergent_kernel, {1, kCount}), synchronize(device())),
               "thread 63 of block 0 never reaches the barrier");
}

TEST(TheEmulator, CatchesAnIndexPastTheEnd) {
  ASSERT_NE(std::getenv("MANTISSA_CUDA_NO_CACHE"), nullptr) << "CTest sets this";
  copy_elements(kCount, kCount, kCount);
  EXPECT_DEATH(copy_elements(kCount + 1, kCount, 2 * kCount),
               "thread 64 .* past the end of an allocation of 256 bytes");
  EXPECT_DEATH(copy_elements(kCount, kCount, kCount - 1), "wrote past the end of an allocation of 252 bytes");
}

TEST(TheEmulator, CatchesTheHostReadingDeviceMemory) {
  EXPECT_DEATH(std::exit(static_cast<int>(*zeros({4}).data<volatile float>())), "the host touched byte 0");
}

TEST(TheEmulator, CatchesAMissingStreamEvent) {
  cudaStream_t other = nullptr;
  ASSERT_EQ(cudaStreamCreateWithFlags(&other, cudaStreamNonBlocking), cudaSuccess);
  const auto handed_over = [&](bool other_waits, bool compute_waits) {
    const Tensor x = zeros({4});
    const Tensor out = zeros({4});
    synchronize(device());
    kernels::fill(x, 1);
    if (other_waits) cuda::Event(cuda::compute_stream()).hold_back(other);
    cudaMemcpyAsync(out.data(), x.data(), x.bytes(), cudaMemcpyDeviceToDevice, other);
    if (compute_waits) cuda::Event(other).hold_back(cuda::compute_stream());
    const double seen = doubles(out)[0];
    cuda::Event(other).wait();
    return seen;
  };
  EXPECT_EQ(handed_over(true, true), 1);
  EXPECT_EQ(handed_over(false, true), 0);
  EXPECT_EQ(handed_over(true, false), 0);
}

TEST(TheEmulator, CatchesASwappedLeadingDimension) {
  // Both matrices have a row stride of 3. The faulty calls pass a matrix's number of rows instead.
  const Tensor small = tensor_of({2, 3}, {1, 0, 0, 0, 1, 0});
  const Tensor large = tensor_of({4, 3}, {1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12});
  const auto product = [&](int64_t small_stride, int64_t large_stride) {
    const Tensor out = blank({2, 4});
    const cuda::Refusal refusal =
        cuda::cublaslt_multiply({.left = {.data = small.data(), .stride = small_stride},
                                 .right = {.data = large.data(), .stride = large_stride},
                                 .rows = 2,
                                 .columns = 4,
                                 .depth = 3,
                                 .out = out.data()});
    EXPECT_FALSE(refusal);
    return doubles(out);
  };
  EXPECT_EQ(product(3, 3), (Doubles{1, 4, 7, 10, 2, 5, 8, 11}));
  EXPECT_DEATH(product(2, 3), "a leading dimension is less");
  EXPECT_DEATH(product(3, 4), "A needs 60 bytes");
}

// The emulator postpones a stream's work, so each result is right only if the streams wait for each other.
TEST(AnotherLibrarysStream, TakesOurKernelsInOrder) {
  cudaStream_t theirs = nullptr;
  cuda::check(cudaStreamCreateWithFlags(&theirs, cudaStreamNonBlocking), "cudaStreamCreateWithFlags");
  const Tensor x = blank({kCount});
  kernels::fill(x, 3);
  cuda::on_stream(theirs, [&] {
    EXPECT_EQ(cuda::compute_stream(), theirs);
    kernels::binary(kernels::Binary::multiply, x, x, x);
  });
  EXPECT_NE(cuda::compute_stream(), theirs);
  kernels::binary(kernels::Binary::add, x, x, x);
  EXPECT_EQ(doubles(x), Doubles(kCount, 18));
}

}  // namespace
}  // namespace mantissa::test
