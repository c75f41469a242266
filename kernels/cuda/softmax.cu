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

__global__ void __launch_bounds__(kMostThreads) cross_entropy_kernel(CrossEntropy task) {
  const int64_t start = blockIdx.x * task.columns;
  const int32_t target = task.targets[blockIdx.x];
  float* loss = task.losses + 2 * int64_t{blockIdx.x};
  if (target == task.ignored_target) {
    if (threadIdx.x < 2) loss[threadIdx.x] = 0;
    for (int64_t column = first_column(); task.gradient && column < task.columns; column += column_step()) {
      task.gradient.store(start + column, count_from(column, task.columns), {});
    }
    return;
  }

  const bool valid = target >= 0 && target < task.classes;
  const float chosen = valid ? task.logits.at(start + target) : float_of(kNanBits);
  const Denominator row = weigh(task.logits, start, task.classes);
  if (threadIdx.x == 0) {
    loss[0] = logf(row.total) + (row.peak - chosen);
    loss[1] = 1;
    if (!valid)
      report(task.stray, {StrayIndex::Kind::target, target, static_cast<int32_t>(blockIdx.x),
                          static_cast<int32_t>(task.classes)});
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
    const int64_t columns = arguments.logits.columns();
    launch(
        cross_entropy_kernel, grid_for(arguments.logits),
        CrossEntropy{arguments.logits, arguments.gradient, arguments.targets.data<int32_t>(),
                     arguments.upstream.data<float>(), arguments.losses.data<float>(), columns,
                     columns - arguments.padding, arguments.ignored_target, arguments.z_loss, stray_index()});
  }

  bool fuses(const kernels::CrossEntropyArguments& arguments) const override {
    return is_dense_loss(arguments);
  }
};

}  // namespace
}  // namespace mantissa::cuda

MANTISSA_IMPLEMENT_ON_CUDA(SoftmaxKernels, Softmax)
