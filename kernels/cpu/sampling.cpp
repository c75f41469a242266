#include "kernels/sampling.h"

#include <algorithm>
#include <numeric>
#include <vector>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/sampling.cpp"
#include <hwy/foreach_target.h>

#include "kernels/cpu/math-inl.h"

HWY_BEFORE_NAMESPACE();
namespace mantissa::cpu::HWY_NAMESPACE {
namespace {

using kernels::Draw;

// Weights are summed in FP32 within a stretch, and in double precision across stretches.
constexpr int64_t kStretch = 256;

// The largest logit, or NaN if any is not finite.
float peak_of(std::span<const float> logits) {
  Floats peak = splat(logits[0]);
  Ints magnitude = hn::Zero(kInts);
  for_lanes(std::ssize(logits), [&](int64_t i, auto count) MANTISSA_INLINE {
    const Floats values = first_lanes(load(&logits[i]), count, splat(logits[0]));
    peak = hn::Max(peak, values);
    magnitude = hn::Max(magnitude, magnitude_of(values));
  });
  return is_finite(float_of(max_of(magnitude))) ? max_of(peak) : NAN;
}

int32_t first_equal(std::span<const float> logits, float value) {
  int64_t first = 0;
  while (hn::AllFalse(kFloats, load(&logits[first]) == splat(value))) first += kLanes;
  return static_cast<int32_t>(std::find(logits.begin() + first, logits.end(), value) - logits.begin());
}

// The first index at which the running sum exceeds `mass`, or else the last that has any weight. It subtracts
// the weights before that index from `mass`.
template <class Weight>
int64_t find_mass(int64_t count, double& mass, const Weight& weight) {
  int64_t last = 0;
  for (int64_t index = 0; index < count; ++index) {
    if (weight(index) > mass) return index;
    if (weight(index) > 0) last = index;
    mass -= weight(index);
  }
  mass = INFINITY;
  return last;
}

int32_t draw_by_rank(std::span<const float> logits, const float* weights, double total, const Draw& draw) {
  const bool has_top_k = draw.top_k > 0 && draw.top_k < std::ssize(logits);
  // Tokens below this weight together have less than top-p leaves out.
  const double least = has_top_k ? 0 : (1 - draw.top_p) * total / static_cast<double>(2 * logits.size());
  std::vector<int32_t> tokens;
  for (int32_t token = 0; token < std::ssize(logits); ++token) {
    if (weights[token] > least) tokens.push_back(token);
  }
  const auto likelier = [&](int32_t a, int32_t b) {
    return logits[a] != logits[b] ? logits[a] > logits[b] : a < b;
  };
  if (has_top_k) {
    const int64_t kept = std::min(draw.top_k, std::ssize(tokens));
    std::ranges::partial_sort(tokens, tokens.begin() + kept, likelier);
    tokens.resize(kept);
  } else {
    std::ranges::sort(tokens, likelier);
  }
  std::vector<double> below(tokens.size());
  std::transform_inclusive_scan(tokens.begin(), tokens.end(), below.begin(), std::plus(),
                                [&](int32_t token) { return double{weights[token]}; });
  const auto last =
      std::lower_bound(below.begin(), below.end() - 1, draw.top_p * (has_top_k ? below.back() : total));
  return tokens[std::upper_bound(below.begin(), last, draw.uniform * *last) - below.begin()];
}

HWY_NOINLINE int32_t choose(std::span<const float> logits, const Draw& draw) {
  const float peak = peak_of(logits);
  if (std::isnan(peak)) return kernels::kNoToken;
  if (draw.temperature == 0) return first_equal(logits, peak);

  const int64_t count = std::ssize(logits), stretches = ceil_div(count, kStretch);
  const auto [weights, sums] = scratch(stretches * kStretch, stretches);
  const Floats sharpness = splat(
      static_cast<float>(std::clamp<double>(1 / draw.temperature, kSmallestNormalFloat, kLargestFloat)));
  double total = 0;
  for (int64_t first = 0; first < count; first += kStretch) {
    Floats sum = zeros();
    for_lanes(std::min(kStretch, count - first), [&, weights = weights](int64_t i,
                                                                        auto lanes) MANTISSA_INLINE {
      const Floats weight = first_lanes(decay((load(&logits[first + i]) - splat(peak)) * sharpness), lanes);
      store(weight, weights + first + i);
      sum = sum + weight;
    });
    total += sums[first / kStretch] = sum_of(sum);
  }
  if (draw.top_p < 1 || (draw.top_k > 0 && draw.top_k < count))
    return draw_by_rank(logits, weights, total, draw);
  double mass = draw.uniform * total;
  const int64_t first = kStretch * find_mass(stretches, mass, [sums = sums](int64_t i) { return sums[i]; });
  return static_cast<int32_t>(first + find_mass(std::min(kStretch, count - first), mass,
                                                [own = weights + first](int64_t i) { return own[i]; }));
}

class Sampler final : public kernels::SamplingKernels {
 public:
  void sample(const Tensor& logits, const Draw* draws, int32_t* tokens) const override {
    const int64_t width = logits.columns();
    parallel_ranges(logits.rows(), rows_per_task(width), [&](int64_t first, int64_t last) {
      for (int64_t row = first; row < last; ++row)
        tokens[row] = choose(logits.floats().subspan(row * width, width), draws[row]);
    });
  }
};

}  // namespace

MANTISSA_IMPLEMENT(SamplingKernels, Sampler)

}  // namespace mantissa::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
MANTISSA_DISPATCH(SamplingKernels)
#endif
