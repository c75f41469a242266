// The generic cast reads a tile once and applies an optional activation. It writes the rowwise and columnwise
// codes, their block scales and the amax.
#include "kernels/quantize.h"

#include "kernels/cuda/activations.h"
#include "kernels/cuda/block_maxima.h"
#include "kernels/cuda/decode.h"
#include "kernels/cuda/patch_casts.h"

namespace mantissa::cuda {
namespace {

using kernels::QuantizeOptions;

constexpr int kTile = 64;
constexpr int kLanesPerRow = kTile / kPack;
constexpr int kRowsAtOnce = kThreads / kLanesPerRow;
constexpr int kRounds = kTile / kRowsAtOnce;

// Whether neighbouring lanes hold a whole quantisation block, and so can find its amax with shuffles.
bool blocks_fit_lanes(const QuantSpec& spec) {
  const BlockShape& block = spec.block;
  return block.rows == 1 && block.columns >= kPack && kTile % block.columns == 0 &&
         !is_fitted(spec.scale_rule);
}

struct Source {
  explicit Source(const kernels::Activated& activated)
      : x(activated.x),
        rows(activated.x.rows()),
        columns(activated.x.columns() / (activated.activation.gated ? 2 : 1)),
        tiles_across(larger<int64_t>(ceil_div(columns, kTile), 1)),
        op(activated.activation.op.value_or(kernels::Unary::silu)),
        activates(!activated.activation.is_none()),
        gated(activated.activation.gated) {}

  Values x;
  int64_t rows, columns;
  uint32_t tiles_across;
  kernels::Unary op;
  bool activates, gated;
};

// The swizzled index of a tile's element in shared memory. Neither writing rows nor reading columns causes a
// bank conflict.
__device__ int staged_at(int row, int column) {
  const int mixed = row ^ column;
  return row * kTile + (column & 32) + ((mixed & 31) ^ (mixed >> 5 << 2));
}

// `Activates` is a template parameter because the activations' registers would slow down the plain cast.
template <bool Activates>
__global__ void __launch_bounds__(kThreads, Activates ? 3 : 4)
    quantize_kernel(const __grid_constant__ Source source, const __grid_constant__ Target plain,
                    const __grid_constant__ Target turned) {
  const int64_t top = int64_t{blockIdx.x / source.tiles_across} * kTile;
  const int64_t left = int64_t{blockIdx.x % source.tiles_across} * kTile;
  const int across = static_cast<int>(threadIdx.x % kLanesPerRow) * kPack;
  const auto down = [](int round) {
    return round * kRowsAtOnce + static_cast<int>(threadIdx.x / kLanesPerRow);
  };
  const auto count_in = [&](int round) {
    return top + down(round) < source.rows ? count_from(left + across, source.columns) : 0;
  };

  std::array<Stored, kRounds> stored;
  std::array<Stored, kRounds> stored_ups;
  unrolled<kRounds>([&](int round) {
    const int64_t first = (top + down(round)) * source.columns * (source.gated ? 2 : 1) + left + across;
    stored[round] = source.x.fetch(first, count_in(round));
    if constexpr (Activates)
      stored_ups[round] = source.x.fetch(first + source.columns, source.gated ? count_in(round) : 0);
  });

  auto& staged = shared<std::array<float, kTile * kTile>>();
  const TensorScaling plain_scaling = plain.tensor_scaling();
  uint32_t largest = 0;
  unrolled<kRounds>([&](int round) {
    Pack pack = source.x.decode(stored[round]);
    if constexpr (Activates) {
      pack = source.gated ? swiglu(pack, source.x.decode(stored_ups[round]))
                          : apply<&Tangent::value>(source.op, pack);
      pack = source.x.decode(source.x.encode(pack));  // round as if the activation had been stored
      if (const int count = count_in(round); count < kPack)
        unrolled([&](int i) { pack[i] = i < count ? pack[i] : 0; });
    }
    largest = larger(largest, amax_bits(pack));
    if (turned.matrix.codes != nullptr)
      unrolled([&](int i) { staged[staged_at(down(round), across + i)] = pack[i]; });
    const int64_t row = top + down(round);
    if (plain.matrix.codes != nullptr)
      plain.write(pack, plain_scaling, row, left + across, {row * source.columns + left + across, 1});
  });

  if (turned.matrix.codes != nullptr) {
    const TensorScaling scaling = turned.tensor_scaling();
    __syncthreads();
    unrolled<kRounds>([&](int round) {
      const int64_t column = left + down(round);
      turned.write(pack_of([&](int i) { return staged[staged_at(across + i, down(round))]; }), scaling,
                   column, top + across, {(top + across) * source.columns + column, source.columns});
    });
  }

  largest = across_block(largest, Largest());
  if (threadIdx.x != 0) return;
  plain.finish(largest);
  turned.finish(largest);
}

// Replaces each block's amax by its multiplier.
__global__ void block_scales_kernel(const __grid_constant__ Target target, float* values, int64_t blocks) {
  if (const int64_t block = thread_number(); block < blocks) {
    values[block] = target.scale_block(values[block], target.tensor_scaling(), block);
  }
}

// Each thread fits the scale of one block of `x`, and stores it with its multiplier. The blocks run `down`
// the columns of `x` or along its rows, and the target may hold `x` `turned`.
__global__ void fitted_scales_kernel(Values x, int64_t rows, int64_t columns, bool down, bool turned,
                                     const __grid_constant__ Target target, Noise noise, float* multipliers) {
  const int64_t across = down ? columns : ceil_div(columns, kFittedBlock);
  const int64_t row = thread_number() / across * (down ? kFittedBlock : 1);
  const int64_t column = thread_number() % across * (down ? 1 : kFittedBlock);
  if (row >= rows) return;
  const int64_t count = down ? rows - row : columns - column;
  BlockMagnitudes block;
  unrolled<kFittedBlock>([&](int i) {
    block[i] = i < count ? fabsf(x.at(row * columns + column + i * (down ? columns : 1))) : 0;
  });
  const ScaleRule rule = target.matrix.spec.scale_rule;
  const uint32_t draw =
      rule == ScaleRule::ms_eden ? noise.current().noise(noise.first / kFittedBlock + thread_number()) : 0;
  const FittedScale fitted = fit_scale(block, rule, target.tensor_scaling(), draw);
  const int64_t index = turned ? target.matrix.block_at(column, row) : target.matrix.block_at(row, column);
  target.matrix.block_scales[index] = fitted.code;
  multipliers[index] = fitted.multiplier;
}

__global__ void round_wide_kernel(Values x, Values out, int64_t elements,
                                  const __grid_constant__ Encoder encoder, Signals signals) {
  const auto [first, count] = flat_place(elements);
  const Pack pack = x.load(first, count);
  if (count > 0) out.store(first, count, encoder.rounded(pack, first));
  if (const uint32_t largest = across_lanes(amax_bits(pack), Largest()); lane() == 0) signals.give(largest);
}

struct History {
  uint32_t* observed;
  float* maxima;
  const float* targets;
  const int32_t* is_gradient;
  float* multipliers;
  int64_t length;
};

// Each warp updates the amax history and the delayed scale of one tensor.
__global__ void commit_kernel(History history, int64_t position, const float* loss_scales,
                              const int32_t* held) {
  if (held != nullptr && *held != 0) return;
  const int64_t tensor = blockIdx.x;
  const bool is_gradient = history.is_gradient[tensor] != 0;
  float* maxima = history.maxima + tensor * history.length;
  float largest = 0;
  for (int64_t step = lane(); step < history.length; step += kWarp) {
    if (step == position) {
      const float observed = float_of(history.observed[tensor]) / (is_gradient ? loss_scales[0] : 1);
      history.observed[tensor] = 0;
      maxima[step] = is_finite(observed) ? observed : 0;
    }
    largest = fmaxf(largest, maxima[step]);
  }
  const float amax = across_lanes(largest, Largest()) * (is_gradient ? loss_scales[1] : 1);
  if (lane() == 0 && amax > 0 && is_finite(amax))
    history.multipliers[tensor] = tensor_multiplier(amax, history.targets[tensor]);
}

bool needs_own_pass(const QuantizedTensor& out) {
  return out.block_scales.defined() && !blocks_fit_lanes(out.spec);
}

// Computes block scales in a separate pass, for blocks that fail `blocks_fit_lanes`. `target` points into the
// returned multipliers, so the caller must keep them alive.
Tensor scale_blocks_ahead(const Tensor& x, const QuantizedTensor& out, bool turned, const Noise& noise,
                          Target& target) {
  if (!needs_own_pass(out)) return {};
  const bool fits = is_fitted(out.spec.scale_rule);
  Tensor values = fits ? Tensor::empty(out.block_scales.shape(), DType::fp32, Device::cuda)
                       : block_maxima(x, out, turned);
  const Grid grid{ceil_div(values.elements(), kThreads)};
  if (fits) {
    launch(fitted_scales_kernel, grid, x, x.rows(), x.columns(), (out.spec.block.rows > 1) != turned, turned,
           target, noise, values.data<float>());
  } else {
    launch(block_scales_kernel, grid, target, values.data<float>(), values.elements());
  }
  target.block_multipliers = values.data<float>();
  return values;
}

class Quantize final : public kernels::QuantizeKernels {
 public:
  void quantize(const Tensor& x, const Tensor& amax, const QuantizeOptions& options,
                const QuantizedTensor& out) const override {
    if (!out.spec.element.packed()) {
      return launch(round_wide_kernel, flat_grid(x.elements()), x, out.codes, x.elements(),
                    Encoder(out.spec.element, options), Signals(options));
    }
    quantize_fused({x}, amax, options, {}, {out, {}}, {});
  }

  bool fuses(const QuantSpec& spec) const override {
    return spec.element.packed() && spec.zero_point == ZeroPoint::none;
  }

  void quantize_fused(const kernels::Activated& activated, const Tensor& amax, const QuantizeOptions& rowwise,
                      const QuantizeOptions& columnwise, const kernels::Orientations& out,
                      const Tensor& column_sums) const override {
    Target plain(out.rowwise, amax, rowwise);
    Target turned(out.columnwise.matrix, amax, columnwise);
    if (cast_patches(activated, plain, turned, column_sums)) return;

    // The generic kernel can fuse a forward activation other than GeGLU, but nothing else. In the other
    // cases, store the activation's result first.
    const bool reads_twice = needs_own_pass(out.rowwise) || needs_own_pass(out.columnwise.matrix);
    const bool stores = reads_twice || activated.activation.is_geglu() || activated.gradient.defined() ||
                        column_sums.defined();
    const kernels::Activated x = stores ? kernels::Activated{activated.value(column_sums)} : activated;
    const std::array multipliers{
        scale_blocks_ahead(x.x, out.rowwise, false, rowwise.noise, plain),
        scale_blocks_ahead(x.x, out.columnwise.matrix, true, columnwise.noise, turned)};
    if (stores && cast_patches(x, plain, turned, {})) return;
    const Source source(x);
    const int64_t tiles = larger<int64_t>(ceil_div(source.rows, kTile), 1) * source.tiles_across;
    launch(source.activates ? quantize_kernel<true> : quantize_kernel<false>, {tiles}, source, plain, turned);
  }

  void dequantize(const QuantizedTensor& matrix, const Tensor& out) const override {
    matrix.spec.element.packed() ? decode_packed(matrix, true, out) : kernels::convert(matrix.codes, out);
  }

  void commit_scales(const kernels::DelayedScales& scales, int64_t position, const Tensor& loss_scales,
                     const Tensor& held) const override {
    launch(commit_kernel, {scales.history.rows(), kWarp},
           History{scales.observed.data<uint32_t>(), scales.history.data<float>(),
                   scales.targets.data<float>(), scales.is_gradient.data<int32_t>(),
                   scales.multipliers.data<float>(), scales.history.columns()},
           position, loss_scales.data<float>(), held.data<int32_t>());
  }
};

}  // namespace
}  // namespace mantissa::cuda

MANTISSA_IMPLEMENT_ON_CUDA(QuantizeKernels, Quantize)
