// Each block draws one row's token. Nothing is sorted: top-k, top-p and the draw itself each look for the key
// at which a sum over all larger keys reaches some amount, and they find it a few bits at a time.
#include "kernels/sampling.h"

#include "kernels/cuda/combine.h"
#include "kernels/indexing.h"

namespace mantissa::cuda {
namespace {

using kernels::Draw;

constexpr int kDigitBits = 4, kDigits = 1 << kDigitBits;
constexpr int kMostThreads = 1024;

struct Row {
  // All keys differ. By rank, a likelier token has a larger one, and otherwise a token with a lower id.
  __device__ uint64_t key(int token) const {
    const uint64_t rank = by_rank ? kernels::ranking_key(logits[token], token) >> 32 : 0;
    return rank << id_bits | static_cast<uint32_t>(count - 1 - token);
  }
  __device__ float weight(int token) const { return expf((logits[token] - peak) * sharpness); }

  const float* logits;
  int count, id_bits;
  bool by_rank;
  float peak, sharpness;
};

// The sum of the weights whose keys are at least `lowest`.
__device__ float weight_from(const Row& row, uint64_t lowest) {
  float sum = 0;
  for (int token = static_cast<int>(threadIdx.x); token < row.count; token += static_cast<int>(blockDim.x))
    sum += row.key(token) >= lowest ? row.weight(token) : 0;
  return across_block(sum, Add());
}

// Going down the keys to `lowest`, returns the first at which the sum of the weights exceeds `amount`, or
// else the last that has any weight. If it `counts`, each weight is 1.
__device__ uint64_t key_at(const Row& row, uint64_t lowest, float amount, bool counts) {
  auto& of_warps = shared<std::array<std::array<float, kDigits>, kMostThreads / kWarp>>();
  uint64_t prefix = 0;
  for (int shift = row.id_bits + (row.by_rank ? 32 : 0) - kDigitBits; shift >= 0; shift -= kDigitBits) {
    std::array<float, kDigits> sums{};
    for (int token = static_cast<int>(threadIdx.x); token < row.count;
         token += static_cast<int>(blockDim.x)) {
      const uint64_t key = row.key(token);
      if (key < lowest || key >> shift >> kDigitBits != prefix) continue;
      const float weight = counts ? 1 : row.weight(token);
      unrolled<kDigits>([&](int digit) {
        sums[digit] += static_cast<int>(key >> shift & (kDigits - 1)) == digit ? weight : 0;
      });
    }
    __syncthreads();  // the previous round may still be reading `of_warps`
    unrolled<kDigits>([&](int digit) {
      const float sum = across_lanes(sums[digit], Add());
      if (lane() == 0) of_warps[warp()][digit] = sum;
    });
    __syncthreads();
    int chosen = 0;
    float before = 0, passed = 0;
    for (int digit = kDigits - 1; digit >= 0 && passed <= amount; --digit) {
      const float sum =
          across_lanes(lane() < static_cast<int>(blockDim.x) / kWarp ? of_warps[lane()][digit] : 0, Add());
      if (sum == 0) continue;
      chosen = digit;
      before = passed;
      passed += sum;
    }
    amount -= before;
    prefix = prefix << kDigitBits | chosen;
  }
  return prefix;
}

__global__ void __launch_bounds__(kMostThreads)
    sample_kernel(const float* logits, int count, int id_bits, const Draw* draws, int32_t* tokens) {
  const Draw draw = draws[blockIdx.x];
  const bool has_top_k = draw.top_k > 0 && draw.top_k < count;
  Row row{logits + int64_t{blockIdx.x} * count, count,          id_bits,
          has_top_k || draw.top_p < 1,          -kLargestFloat, 0};
  uint32_t magnitude = 0, from_end = 0;
  for (int token = static_cast<int>(threadIdx.x); token < count; token += static_cast<int>(blockDim.x)) {
    magnitude = larger(magnitude, magnitude_bits(row.logits[token]));
    if (row.logits[token] <= row.peak && from_end > 0) continue;
    row.peak = row.logits[token];
    from_end = count - token;
  }
  const float own_peak = row.peak;
  row.peak = across_block(row.peak, Largest());
  int32_t token = count - static_cast<int32_t>(across_block(own_peak == row.peak ? from_end : 0, Largest()));
  if (across_block(magnitude, Largest()) >= kInfinityBits) {
    token = kernels::kNoToken;
  } else if (draw.temperature > 0) {
    row.sharpness = static_cast<float>(
        smaller<double>(larger<double>(1 / draw.temperature, kSmallestNormalFloat), kLargestFloat));
    uint64_t lowest = has_top_k ? key_at(row, 0, static_cast<float>(draw.top_k) - 0.5F, true) : 0;
    if (draw.top_p < 1)
      lowest = key_at(row, lowest, static_cast<float>(draw.top_p * weight_from(row, lowest)), false);
    const uint64_t key =
        key_at(row, lowest, static_cast<float>(draw.uniform * weight_from(row, lowest)), false);
    token = count - 1 - static_cast<int32_t>(key & ((uint64_t{1} << id_bits) - 1));
  }
  if (threadIdx.x == 0) tokens[blockIdx.x] = token;
}

class Sampler final : public kernels::SamplingKernels {
 public:
  void sample(const Tensor& logits, const Draw* draws, int32_t* tokens) const override {
    int id_bits = kDigitBits;
    while (int64_t{1} << id_bits < logits.columns()) id_bits += kDigitBits;
    launch(sample_kernel, {logits.rows(), threads_for_row(logits.columns(), 2, kMostThreads)},
           logits.data<float>(), static_cast<int>(logits.columns()), id_bits, draws, tokens);
  }
};

}  // namespace
}  // namespace mantissa::cuda

MANTISSA_IMPLEMENT_ON_CUDA(SamplingKernels, Sampler)
