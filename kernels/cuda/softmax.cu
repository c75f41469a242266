// Each block handles one row and reads it twice, the second time from the cache.
#include "kernels/softmax.h"

#include "kernels/cuda/combine.h"
#include "kernels/cuda/dense_loss.h"

namespace mantissa::cuda {
namespace {

constexpr int kMostThreads = 1024;

struct Denominator {
  float peak, total;
};

__device__ int64_t first_column() { return threadIdx.x * kPack; }
__device__ int64_t column_step() { return blockDim.x * kPack; }

// Finds the row's maximum and softmax denominator in one pass: a thread rescales its sum at each new maximum.
__device__ Denominator weigh(const Values& x, int64_t start, int64_t width) {
  float peak = -kLargestFloat;
  float total = 0;
  Stored next = x.fetch(start + first_column(), count_from(first_column(), width));
  for (int64_t column = first_column(); column < width; column += column_step()) {
    Pack pack = x.decode(next);
    next = x.fetch(start + column + column_step(), count_from(column + column_step(), width));
    if (const int count = count_from(column, width); count < kPack) {
      unrolled([&](int i) { pack[i] = i < count ? pack[i] : -float_of(kInfinityBits); });
    }
    const float earlier = peak;
    unrolled([&](int i) { peak = fmaxf(peak, pack[i]); });
    total = fmaf(total, expf(earlier - peak), sum_of(pack_of([&](int i) { return expf(pack[i] - peak); })));
  }
  const float row_peak = across_block(peak, Largest());
  return {row_peak, across_block(total * expf(peak - row_peak), Add())};
}

// Calls `use(column, pack)` on this thread's packs in reverse, since the last are likeliest to be cached.
template <class Use>
__device__ __forceinline__ void read_again(const Values& x, int64_t start, int64_t width, const Use& use) {
  if (first_column() >= width) return;
  int64_t column = first_column() + (width - 1 - first_column()) / column_step() * column_step();
  for (Stored next = x.fetch(start + column, count_from(column, width)); column >= 0;
       column -= column_step()) {
    const Pack pack = x.decode(next);
    next = x.fetch(start + column - column_step(), column >= column_step() ? kPack : 0);
    use(column, pack);
  }
}

__global__ void __launch_bounds__(kMostThreads) softmax_kernel(Values x, Values out, int64_t width) {
  const int64_t start = blockIdx.x * width;
  const Denominator row = weigh(x, start, width);
  const float factor = 1 / row.total;
  read_again(x, start, width, [&](int64_t column, const Pack& pack) {
    out.store(start + column, count_from(column, width),
              pack_of([&](int i) { return expf(pack[i] - row.peak) * factor; }));
  });
}

__global__ void __launch_bounds__(kMostThreads)
    softmax_backward_kernel(Values probabilities, Values gradient, Values out, int64_t width) {
  const int64_t start = blockIdx.x * width;
  float expected = 0;
  for (int64_t column = first_column(); column < width; column += column_step()) {
    const Stored given = gradient.fetch(start + column, count_from(column, width));
    const Pack weights = probabilities.load(start + column, count_from(column, width));
    expected += dot(weights, gradient.decode(given));
  }
  expected = across_block(expected, Add());
  read_again(gradient, start, width, [&](int64_t column, const Pack& given) {
    const Pack weights = probabilities.load(start + column, count_from(column, width));
    out.store(start + column, count_from(column, width),
              pack_of([&](int i) { return weights[i] * (given[i] - expected); }));
  });
}

struct CrossEntropy {
  Values logits, gradient;
  const int32_t* targets;
  const float* upstream;
  float* losses;
  int64_t columns, classes;
  int32_t ignored_target;
  float z_loss;
  StrayIndex* stray;
};

// If this block's row has an ignored target, zeroes its `count` results and its gradient, and returns true.
__device__ bool skips_row(const CrossEntropy& task, float* results, unsigned count) {
  if (task.targets[blockIdx.x] != task.ignored_target) return false;
  if (threadIdx.x < count) results[threadIdx.x] = 0;
  for (int64_t column = first_column(); task.gradient && column < task.columns; column += column_step())
    task.gradient.store(blockIdx.x * task.columns + column, count_from(column, task.columns), {});
  return true;
}

__device__ void report_target(const CrossEntropy& task) {
  report(task.stray, {StrayIndex::Kind::target, task.targets[blockIdx.x], static_cast<int32_t>(blockIdx.x),
                      static_cast<int32_t>(task.classes)});
}

__global__ void __launch_bounds__(kMostThreads) cross_entropy_kernel(CrossEntropy task) {
  const int64_t start = blockIdx.x * task.columns;
  const int32_t target = task.targets[blockIdx.x];
  float* loss = task.losses + 2 * int64_t{blockIdx.x};
  if (skips_row(task, loss, 2)) return;
  const bool valid = target >= 0 && target < task.classes;
  const float chosen = valid ? task.logits.at(start + target) : float_of(kNanBits);
  const Denominator row = weigh(task.logits, start, task.classes);
  if (threadIdx.x == 0) {
    loss[0] = logf(row.total) + (row.peak - chosen);
    loss[1] = 1;
    if (!valid) report_target(task);
  }
  if (!task.gradient) return;

  const float factor = *task.upstream / row.total;
  const float gain = kernels::z_loss_gain(task.z_loss, logf(row.total) + row.peak);
  read_again(task.logits, start, task.columns, [&](int64_t column, const Pack& pack) {
    const int classes = count_from(column, task.classes);
    const int hit = target >= column ? count_from(column, target) : kPack;
    task.gradient.store(
        start + column, count_from(column, task.columns), pack_of([&](int i) {
          return i < classes ? (expf(pack[i] - row.peak) * gain - (i == hit ? row.total : 0)) * factor : 0;
        }));
  });
}

__global__ void __launch_bounds__(kMostThreads) divergence_kernel(CrossEntropy task, Values reference) {
  const int64_t start = blockIdx.x * task.columns, their_start = blockIdx.x * task.classes;
  const int32_t target = task.targets[blockIdx.x];
  float* results = task.losses + kernels::kDivergenceColumns * int64_t{blockIdx.x};
  if (skips_row(task, results, kernels::kDivergenceColumns)) return;
  const bool valid = target >= 0 && target < task.classes;
  const float chosen = valid ? task.logits.at(start + target) : float_of(kNanBits);
  const Denominator ours = weigh(task.logits, start, task.classes),
                    theirs = weigh(reference, their_start, task.classes);
  // The tops are counted from the row's end, so that the largest is the first of several equal logits.
  uint32_t our_top = 0, their_top = 0;
  float sum = 0;
  read_again(task.logits, start, task.classes, [&](int64_t column, const Pack& pack) {
    const int count = count_from(column, task.classes);
    const Pack their_pack = reference.load(their_start + column, count);
    unrolled([&](int i) {
      if (i >= count) return;
      const float own = pack[i] - ours.peak, their = their_pack[i] - theirs.peak;
      const auto from_end = static_cast<uint32_t>(task.classes - column - i);
      sum = fmaf(expf(their), their - own, sum);
      our_top = larger(our_top, own == 0 ? from_end : 0);
      their_top = larger(their_top, their == 0 ? from_end : 0);
    });
  });
  sum = across_block(sum, Add());
  our_top = across_block(our_top, Largest());
  their_top = across_block(their_top, Largest());
  if (threadIdx.x == 0) {
    results[kernels::kDivergence] = sum / theirs.total + logf(ours.total / theirs.total);
    results[kernels::kCounted] = 1;
    results[kernels::kTopsAgree] = our_top == their_top ? 1 : 0;
    results[kernels::kCrossEntropy] = logf(ours.total) + (ours.peak - chosen);
    if (!valid) report_target(task);
  }
  if (!task.gradient) return;
  const float of_ours =
      *task.upstream * kernels::z_loss_gain(task.z_loss, logf(ours.total) + ours.peak) / ours.total;
  const float of_theirs = *task.upstream / theirs.total;
  read_again(task.logits, start, task.columns, [&](int64_t column, const Pack& pack) {
    const int count = count_from(column, task.classes);
    const Pack their_pack = reference.load(their_start + column, count);
    task.gradient.store(start + column, count_from(column, task.columns), pack_of([&](int i) {
                          return i < count ? expf(pack[i] - ours.peak) * of_ours -
                                                 expf(their_pack[i] - theirs.peak) * of_theirs
                                           : 0;
                        }));
  });
}

CrossEntropy task_of(const kernels::CrossEntropyArguments& arguments) {
  const int64_t columns = arguments.logits.columns();
  return {arguments.logits,
          arguments.gradient,
          arguments.targets.data<int32_t>(),
          arguments.upstream.data<float>(),
          arguments.losses.data<float>(),
          columns,
          columns - arguments.padding,
          arguments.ignored_target,
          arguments.z_loss,
          stray_index()};
}

Grid grid_for(const Tensor& x) { return {x.rows(), threads_for_row(x.columns(), 2, kMostThreads)}; }

class Softmax final : public kernels::SoftmaxKernels {
 public:
  void forward(const Tensor& x, const Tensor& out) const override {
    launch(softmax_kernel, grid_for(x), x, out, x.columns());
  }

  void backward(const Tensor& probabilities, const Tensor& gradient, const Tensor& out) const override {
    launch(softmax_backward_kernel, grid_for(out), probabilities, gradient, out, out.columns());
  }

  void cross_entropy(const kernels::CrossEntropyArguments& arguments) const override {
    if (is_dense_loss(arguments)) return dense_loss(arguments);
    launch(cross_entropy_kernel, grid_for(arguments.logits), task_of(arguments));
  }

  void divergence(const kernels::CrossEntropyArguments& arguments, const Tensor& reference) const override {
    launch(divergence_kernel, grid_for(arguments.logits), task_of(arguments), reference);
  }

  bool fuses(const kernels::CrossEntropyArguments& arguments) const override {
    return is_dense_loss(arguments);
  }
};

}  // namespace
}  // namespace mantissa::cuda

MANTISSA_IMPLEMENT_ON_CUDA(SoftmaxKernels, Softmax)
