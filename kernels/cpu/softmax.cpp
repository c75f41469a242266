#include "kernels/softmax.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "core/check.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/softmax.cpp"
#include <hwy/foreach_target.h>

#include "kernels/cpu/math-inl.h"

HWY_BEFORE_NAMESPACE();
namespace mantissa::cpu::HWY_NAMESPACE {
namespace {

struct Denominator {
  float peak;
  float total;
};

// Writes e^(x - peak) to `weights`, zero-padded to whole vectors. Returns the peak and the weights' sum.
template <class Exponentiate>
HWY_INLINE Denominator weigh(Values x, int64_t width, float* weights, const Exponentiate& exponentiate) {
  const Floats nothing = splat(-std::numeric_limits<float>::infinity());
  Floats peaks = nothing;
  for_lanes(width, [&](int64_t i, auto count)
                       MANTISSA_INLINE { peaks = hn::Max(peaks, first_lanes(x.load(i), count, nothing)); });
  const float peak = max_of(peaks);
  Floats total = zeros();
  for_lanes(width, [&](int64_t i, auto count) MANTISSA_INLINE {
    const Floats weight = first_lanes(exponentiate(x.load(i) - splat(peak)), count);
    store(weight, weights + i);
    total = total + weight;
  });
  return {peak, sum_of(total)};
}

void write_scaled(const float* weights, int64_t width, float factor, Values out) {
  for_lanes(width, [&](int64_t i, auto count)
                       MANTISSA_INLINE { out.store(i, load(weights + i) * splat(factor), count); });
}

// Zeroes the gradient of the row's padding or, if its target is ignored, of the whole row. Returns whether
// the row counts.
bool begin_row(const kernels::CrossEntropyArguments& arguments, int64_t row, int64_t stride) {
  const int64_t width = stride - arguments.padding;
  const int32_t target = arguments.targets.data<int32_t>()[row];
  const Values gradient = Values(arguments.gradient) + row * stride;
  const bool ignored = target == arguments.ignored_target;
  if (const int64_t first = ignored ? 0 : width; gradient) {
    for_lanes(stride - first,
              [&](int64_t i, auto count) MANTISSA_INLINE { gradient.store(first + i, zeros(), count); });
  }
  require(ignored || (target >= 0 && target < width),
          "cross-entropy: the target {} is outside the vocabulary of {}", target, width);
  return !ignored;
}

void cross_entropy_of_row(const kernels::CrossEntropyArguments& arguments, int64_t row, int64_t stride,
                          float* weights) {
  const int64_t width = stride - arguments.padding;
  const int32_t target = arguments.targets.data<int32_t>()[row];
  const Values gradient = Values(arguments.gradient) + row * stride;
  float* loss = arguments.losses.data<float>() + 2 * row;
  loss[0] = loss[1] = 0;
  if (!begin_row(arguments, row, stride)) return;
  const Values logits = Values(arguments.logits) + row * stride;
  const auto [peak, total] = weigh(logits, width, weights, [](Floats x) MANTISSA_INLINE { return decay(x); });
  loss[0] = std::log(total) + (peak - hn::GetLane(logits.load(target)));
  loss[1] = 1;
  if (!gradient) return;
  if (arguments.z_loss != 0)
    write_scaled(weights, width, kernels::z_loss_gain(arguments.z_loss, std::log(total) + peak), weights);
  weights[target] -= total;
  write_scaled(weights, width, *arguments.upstream.data<float>() / total, gradient);
}

void divergence_of_row(const kernels::CrossEntropyArguments& arguments, const Tensor& reference,
                       int64_t row) {
  const int64_t stride = arguments.logits.columns(), width = stride - arguments.padding;
  float* results = arguments.losses.data<float>() + kernels::kDivergenceColumns * row;
  std::fill_n(results, kernels::kDivergenceColumns, 0.0F);
  if (!begin_row(arguments, row, stride)) return;
  const auto buffers = scratch(width, width);
  float *const our_weights = buffers[0], *const their_weights = buffers[1];
  const Values our_logits = Values(arguments.logits) + row * stride,
               their_logits = Values(reference) + row * width;
  const auto exponentiate = [](Floats x) MANTISSA_INLINE { return decay(x); };
  const Denominator ours = weigh(our_logits, width, our_weights, exponentiate);
  const Denominator theirs = weigh(their_logits, width, their_weights, exponentiate);
  // Subtracting before summing keeps a small divergence accurate, and makes that of equal logits exactly
  // zero.
  Floats sum = zeros();
  for_lanes(width, [&](int64_t i, auto count) MANTISSA_INLINE {
    const Floats gap = (their_logits.load(i) - splat(theirs.peak)) - (our_logits.load(i) - splat(ours.peak));
    sum = hn::MulAdd(load(their_weights + i), first_lanes(gap, count), sum);
  });
  const auto top_of = [&](const float* weights) {
    return std::find(weights, weights + width, 1.0F) - weights;
  };
  results[kernels::kDivergence] = sum_of(sum) / theirs.total + std::log(ours.total / theirs.total);
  results[kernels::kCounted] = 1;
  results[kernels::kTopsAgree] = top_of(our_weights) == top_of(their_weights) ? 1 : 0;
  results[kernels::kCrossEntropy] =
      std::log(ours.total) +
      (ours.peak - hn::GetLane(our_logits.load(arguments.targets.data<int32_t>()[row])));
  const Values gradient = Values(arguments.gradient) + row * stride;
  if (!gradient) return;
  const float upstream = *arguments.upstream.data<float>();
  const Floats of_ours =
      splat(upstream * kernels::z_loss_gain(arguments.z_loss, std::log(ours.total) + ours.peak) / ours.total);
  const Floats of_theirs = splat(upstream / theirs.total);
  for_lanes(width, [&](int64_t i, auto count) MANTISSA_INLINE {
    gradient.store(i, load(our_weights + i) * of_ours - load(their_weights + i) * of_theirs, count);
  });
}

class Softmax final : public kernels::SoftmaxKernels {
 public:
  void forward(const Tensor& x, const Tensor& out) const override {
    const int64_t width = x.columns();
    parallel_ranges(x.rows(), rows_per_task(width), [&](int64_t first, int64_t last) {
      float* weights = scratch(width)[0];
      for (int64_t row = first; row < last; ++row) {
        const auto exponentiate = [](Floats v) MANTISSA_INLINE { return exponential(v); };
        const float total = weigh(Values(x) + row * width, width, weights, exponentiate).total;
        write_scaled(weights, width, 1 / total, Values(out) + row * width);
      }
    });
  }

  void backward(const Tensor& probabilities, const Tensor& gradient, const Tensor& out) const override {
    const int64_t width = out.columns();
    parallel_ranges(out.rows(), rows_per_task(width), [&](int64_t first, int64_t last) {
      for (int64_t row = first; row < last; ++row) {
        const Values weights = Values(probabilities) + row * width;
        const Values upstream = Values(gradient) + row * width;
        const Values result = Values(out) + row * width;
        Floats products = zeros();
        for_lanes(width, [&](int64_t i, auto count) MANTISSA_INLINE {
          products = hn::MulAdd(weights.load(i, count), upstream.load(i, count), products);
        });
        const Floats expected = splat(sum_of(products));
        for_lanes(width, [&](int64_t i, auto count) MANTISSA_INLINE {
          result.store(i, weights.load(i) * (upstream.load(i) - expected), count);
        });
      }
    });
  }

  void cross_entropy(const kernels::CrossEntropyArguments& arguments) const override {
    const int64_t width = arguments.logits.columns();
    parallel_ranges(arguments.logits.rows(), rows_per_task(width), [&](int64_t first, int64_t last) {
      float* weights = scratch(width)[0];
      for (int64_t row = first; row < last; ++row) cross_entropy_of_row(arguments, row, width, weights);
    });
  }

  void divergence(const kernels::CrossEntropyArguments& arguments, const Tensor& reference) const override {
    parallel_ranges(reference.rows(), rows_per_task(reference.columns()), [&](int64_t first, int64_t last) {
      for (int64_t row = first; row < last; ++row) divergence_of_row(arguments, reference, row);
    });
  }
};

}  // namespace

MANTISSA_IMPLEMENT(SoftmaxKernels, Softmax)

}  // namespace mantissa::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
MANTISSA_DISPATCH(SoftmaxKernels)
#endif
