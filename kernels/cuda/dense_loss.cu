// Each block handles one row and reads it twice, the second time from the cache. The main loops ignore the
// target and the padding, which are fixed up separately. Exponentials are in base 2, so a logit costs one
// fused multiply-add and one special-function instruction in each pass.
#include "kernels/cuda/dense_loss.h"

#include <numbers>

#include "kernels/cuda/combine.h"
#include "kernels/cuda/row_codes.h"

namespace mantissa::cuda {
namespace {

using kernels::CrossEntropyArguments;

// With 16-bit logits each thread takes more elements, so that the block's reductions cost no more per byte.
template <DType Type>
constexpr int kMostThreads = Type == DType::fp32 ? 1024 : 512;
constexpr float kLog2E = std::numbers::log2e_v<float>;
// The initial shift. With a larger magnitude, the shift's own rounding error would overflow the exponentials.
constexpr float kLowestShift = -0x1p29F;

template <DType Type>
struct Loss {
  Dense<Type> logits;
  Values any_logit;
  Bf16s gradient;
  uint16_t* any_gradient;
  RowCodes<Element::e5m2> codes;
  const int32_t* targets;
  const float* upstream;
  float* losses;
  int32_t columns, classes;
  int32_t ignored_target;
  float z_loss;
  StrayIndex* stray;
};

// The running denominator of an online softmax: the sum of e^logit is total × 2^shift.
struct Denominator {
  template <size_t Packs>
  __device__ __forceinline__ void add(const std::array<Pack, Packs>& packs) {
    float peak = packs[0][0];
    unrolled<Packs * kPack - 1>([&](int i) { peak = fmaxf(peak, packs[(i + 1) / kPack][(i + 1) % kPack]); });
    move_to(fmaxf(shift, peak * kLog2E));
    unrolled<Packs>([&](int p) { total += sum_of(pack_of([&](int i) { return weight(packs[p][i]); })); });
  }

  __device__ void move_to(float higher) {
    total *= quick_exp2(shift - higher);
    shift = higher;
  }

  __device__ float weight(float logit) const { return quick_exp2(fmaf(logit, kLog2E, -shift)); }

  float shift = kLowestShift, total = 0;
};

// Like `across_block`, but faster for many warps: a second round of shuffles combines the warps' results.
template <class Op>
__device__ float across_warps(float value, float nothing, Op op) {
  auto& of_warps = shared<std::array<float, kWarp>>();
  value = across_lanes(value, op);
  __syncthreads();  // the previous call may still be reading `of_warps`
  if (lane() == 0) of_warps[warp()] = value;
  __syncthreads();
  return across_lanes(lane() < static_cast<int>(blockDim.x / kWarp) ? of_warps[lane()] : nothing, op);
}

// Calls `use` with this thread's packs from `first` towards `end`, loading 64 bytes at a time where possible.
template <DType Type, class Use>
__device__ __forceinline__ void read_row(const Dense<Type>& row, int first, int end, int step,
                                         const Use& use) {
  constexpr int kAtOnce = Type == DType::fp32 ? 2 : 4;
  const auto inside = [&](int column) { return step > 0 ? column < end : column >= end; };
  int column = first;
  for (; inside(column + (kAtOnce - 1) * step); column += kAtOnce * step) {
    std::array<Stored, kAtOnce> stored;
    unrolled<kAtOnce>([&](int p) { stored[p] = row.fetch(column + p * step); });
    std::array<Pack, kAtOnce> packs;
    unrolled<kAtOnce>([&](int p) { packs[p] = row.decode(stored[p]); });
    use(column, packs);
  }
  for (; inside(column); column += step) use(column, std::array<Pack, 1>{row.load(column)});
}

template <DType Type, bool ToCodes>
__global__ void __launch_bounds__(kMostThreads<Type>)
    dense_loss_kernel(const __grid_constant__ Loss<Type> task) {
  const int64_t start = int64_t{blockIdx.x} * task.columns;
  const Dense<Type> logits = task.logits.from(start);
  const int own = static_cast<int>(threadIdx.x) * kPack;
  const int step = static_cast<int>(blockDim.x) * kPack;
  const int32_t target = task.targets[blockIdx.x];
  const bool ignored = target == task.ignored_target;
  const bool valid = target >= 0 && target < task.classes;
  const int classes = ignored ? 0 : task.classes;
  const int whole = classes / kPack * kPack;
  const auto ragged_pack = [&] {
    const Pack pack = logits.load(whole);
    return pack_of([&](int i) { return whole + i < classes ? pack[i] : -float_of(kInfinityBits); });
  };
  const bool has_ragged_pack = threadIdx.x == 0 && whole < classes;
  const float chosen = valid ? task.any_logit.at(start + target) : float_of(kNanBits);

  Denominator row;
  read_row(logits, own, whole, step, [&](int /*column*/, const auto& packs) { row.add(packs); });
  if (has_ragged_pack) row.add(std::array<Pack, 1>{ragged_pack()});
  row.move_to(across_warps(row.shift, kLowestShift, Largest()));
  row.total = across_warps(row.total, 0, Add());
  if (threadIdx.x == 0) {
    const float loss = fmaf(-fmaf(chosen, kLog2E, -row.shift), std::numbers::ln2_v<float>, logf(row.total));
    task.losses[2 * int64_t{blockIdx.x}] = ignored ? 0 : loss;
    task.losses[2 * int64_t{blockIdx.x} + 1] = ignored ? 0 : 1;
    if (!valid && !ignored)
      report(task.stray, {StrayIndex::Kind::target, target, static_cast<int32_t>(blockIdx.x), task.classes});
  }
  if (!ToCodes && !task.gradient) return;

  const float gain =
      kernels::z_loss_gain(task.z_loss, fmaf(row.shift, std::numbers::ln2_v<float>, logf(row.total)));
  const float factor = *task.upstream / row.total, of_weights = factor * gain;
  // Found before the loop, whose registers it would otherwise crowd with all its terms.
  const float of_target = ignored ? 0 : (row.weight(chosen) * gain - row.total) * factor;
  const float multiplier = task.codes.multiplier();
  const auto write = [&](int column, const Pack& gradients) {
    const Stored rounded = Bf16s::encode(gradients);
    ToCodes ? task.codes.write(start + column, Bf16s::decode(rounded), multiplier)
            : task.gradient.put(start + column, rounded);
  };
  const auto write_from = [&](int column, const Pack& pack) {
    write(column, pack_of([&](int i) { return row.weight(pack[i]) * of_weights; }));
  };
  // Read the row backwards, since its last packs are the likeliest to be still cached.
  const int last = own < whole ? own + (whole - 1 - own) / step * step : -1;
  read_row(logits, last, 0, -step, [&](int column, const auto& packs) {
    unrolled<sizeof packs / sizeof(Pack)>([&](int p) { write_from(column - p * step, packs[p]); });
  });
  if (has_ragged_pack) write_from(whole, ragged_pack());
  for (int column = static_cast<int>(round_up(classes, kPack)) + own; column < task.columns; column += step)
    write(column, {});

  __syncthreads();
  if (threadIdx.x != 0) return;
  const Stored at_target = Bf16s::encode({of_target});
  if constexpr (ToCodes) {
    const float value = Bf16s::decode(at_target)[0];
    if (valid && !ignored) task.codes.write_one(start + target, value, multiplier);
    // The target's gradient is the row's amax, since the other classes' gradients add up to its magnitude.
    task.codes.finish(magnitude_bits(value));
  } else if (valid && !ignored) {
    task.any_gradient[start + target] = static_cast<uint16_t>(at_target.low.x);
  }
}

template <DType Type>
void launch_loss(const CrossEntropyArguments& arguments) {
  const Tensor& logits = arguments.logits;
  const Loss<Type> task{logits,
                        logits,
                        arguments.gradient,
                        arguments.gradient.data<uint16_t>(),
                        arguments.cast,
                        arguments.targets.data<int32_t>(),
                        arguments.upstream.data<float>(),
                        arguments.losses.data<float>(),
                        static_cast<int32_t>(logits.columns()),
                        static_cast<int32_t>(logits.columns() - arguments.padding),
                        arguments.ignored_target,
                        arguments.z_loss,
                        stray_index()};
  // With a dozen packs per thread, the reductions across the block are a small part of the work.
  launch_specialised(
      arguments.cast.defined() ? dense_loss_kernel<Type, true> : dense_loss_kernel<Type, false>,
      {logits.rows(), threads_for_row(logits.columns(), 12, kMostThreads<Type>)}, task);
}

}  // namespace

bool is_dense_loss(const CrossEntropyArguments& arguments) {
  const Tensor& logits = arguments.logits;
  // The kernel takes the target's gradient for the row's amax, which a z-loss can make untrue.
  if (arguments.z_loss != 0 && arguments.cast.defined()) return false;
  return logits.dtype() != DType::fp16 && logits.columns() < INT_MAX / 2 &&
         are_dense(logits.dtype(), logits) && are_dense(DType::bf16, arguments.gradient) &&
         RowCodes<Element::e5m2>::suits(arguments.cast);
}

void dense_loss(const CrossEntropyArguments& arguments) {
  arguments.logits.dtype() == DType::fp32 ? launch_loss<DType::fp32>(arguments)
                                          : launch_loss<DType::bf16>(arguments);
}

}  // namespace mantissa::cuda
