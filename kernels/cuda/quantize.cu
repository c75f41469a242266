// One kernel reads a tile once, applies an activation, and writes the codes along its rows, those of its
// transpose, their block scales and the amax.
#include "kernels/quantize.h"

#include "kernels/cuda/activations.h"
#include "kernels/cuda/block_maxima.h"
#include "kernels/cuda/combine.h"
#include "kernels/cuda/decode.h"
#include "kernels/cuda/encoder.h"
#include "kernels/cuda/packed_matrix.h"

namespace mantissa::cuda {
namespace {

using kernels::QuantizeOptions;

constexpr int kTile = 64;
constexpr int kLanesPerRow = kTile / kPack;
constexpr int kRowsAtOnce = kThreads / kLanesPerRow;
constexpr int kRounds = kTile / kRowsAtOnce;

// Whether neighbouring lanes hold a whole block, and so can find its scale among themselves.
bool blocks_fit_lanes(const QuantSpec& spec) {
  const BlockShape& block = spec.block;
  return block.rows == 1 && block.columns >= kPack && kTile % block.columns == 0;
}

struct Signals {
  explicit Signals(const QuantizeOptions& options)
      : non_finite(options.non_finite.data<int32_t>()), observed(options.observed_amax.data<uint32_t>()) {}

  __device__ void give(uint32_t amax) const {
    if (non_finite != nullptr && amax >= kInfinityBits) *non_finite = 1;
    if (observed != nullptr) raise_to(observed, amax);
  }

  int32_t* non_finite;
  uint32_t* observed;
};

struct TensorScaling {
  float multiplier, scale;
};

// One packed output.
struct Target {
  Target(const QuantizedTensor& out, const Tensor& own_amax, const QuantizeOptions& options)
      : matrix(out),
        encoder(out.defined() ? Encoder(out.spec.element, options) : Encoder()),
        signals(options),
        amax(own_amax.data<float>()),
        given_multiplier(options.multiplier.data<float>()),
        element_max(full_scale(out.spec.element)),
        reach(tensor_target(out.spec)) {}

  __device__ TensorScaling tensor_scaling() const {
    if (matrix.tensor_scale == nullptr) return {1, 1};
    const float multiplier =
        given_multiplier != nullptr ? *given_multiplier : tensor_multiplier(*amax, reach);
    return {multiplier, tensor_scale_of(multiplier, reach)};
  }

  // Returns the block's multiplier, and stores its scale unless `block` is negative.
  __device__ float scale_block(float block_amax, TensorScaling tensor, int64_t block) const {
    if (matrix.spec.block_scale == BlockScale::fp32) {
      const float scale = fp32_block_scale(block_amax * matrix.spec.reach, matrix.spec.element);
      if (block >= 0) reinterpret_cast<float*>(matrix.block_scales)[block] = scale;
      return 1 / scale;
    }
    const bool e8m0 = matrix.spec.block_scale == BlockScale::e8m0;
    const uint32_t code = e8m0 ? e8m0_code(block_amax, element_max, matrix.spec.scale_rule)
                               : e4m3_scale_code(block_amax, element_max, tensor.multiplier);
    if (block >= 0) matrix.block_scales[block] = code;
    return e8m0 ? e8m0_multiplier(code) : e4m3_multiplier(code, tensor.scale);
  }

  // Every lane must call this, since lanes share blocks.
  __device__ __forceinline__ void write(Pack pack, TensorScaling tensor, int64_t row, int64_t column,
                                        Origin origin) const {
    const int count = row < matrix.rows ? count_from(column, matrix.columns) : 0;
    if (block_multipliers != nullptr && matrix.packs_lie_in_one_block()) {
      const float multiplier = count > 0 ? block_multipliers[matrix.block_at(row, column)] : 0;
      unrolled([&](int i) { pack[i] *= multiplier; });
    } else if (block_multipliers != nullptr) {
      unrolled(
          [&](int i) { pack[i] *= i < count ? block_multipliers[matrix.block_at(row, column + i)] : 0; });
    } else {
      float multiplier = tensor.multiplier;
      if (matrix.block_scales != nullptr) {
        const int lanes = static_cast<int>(matrix.spec.block.columns) / kPack;
        const bool stores = count > 0 && (lane() & (lanes - 1)) == 0;
        const int64_t block = row * matrix.blocks_per_row + (column / kPack >> (__ffs(lanes) - 1));
        multiplier = scale_block(float_of(across_lanes(amax_bits(pack), Largest(), lanes)), tensor,
                                 stores ? block : -1);
      }
      unrolled([&](int i) { pack[i] *= multiplier; });
    }
    if (row >= matrix.rows || column >= round_up(matrix.columns, QuantizedTensor::kRowPadding)) return;
    store_codes(matrix.codes_at(row, column), matrix.spec.element.bits, encoder.codes(pack, count, origin));
  }

  __device__ void finish(uint32_t tile_amax) const {
    if (matrix.tensor_scale != nullptr && blockIdx.x == 0) *matrix.tensor_scale = tensor_scaling().scale;
    signals.give(tile_amax);
  }

  PackedMatrix matrix;
  Encoder encoder;
  Signals signals;
  const float* amax;
  const float* given_multiplier;
  const float* block_multipliers = nullptr;  // for blocks that do not fit the lanes
  float element_max, reach;
};

struct Source {
  explicit Source(const kernels::Activated& activated)
      : x(activated.x),
        rows(activated.x.rows()),
        columns(activated.x.columns() / (activated.activation.gated ? 2 : 1)),
        tiles_across(larger<int64_t>(ceil_div(columns, kTile), 1)),
        op(activated.activation.op.value_or(kernels::Unary::silu)),
        activates(activated.activation.op || activated.activation.gated),
        gated(activated.activation.gated) {}

  Values x;
  int64_t rows, columns;
  uint32_t tiles_across;
  kernels::Unary op;
  bool activates, gated;
};

// Where a tile's element stands in shared memory, such that neither writing rows nor reading columns makes
// two lanes meet in a bank.
__device__ int staged_at(int row, int column) {
  const int mixed = row ^ column;
  return row * kTile + (column & 32) + ((mixed & 31) ^ (mixed >> 5 << 2));
}

// `Activates` is apart because the functions' registers would slow the plain case.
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
      pack = source.x.decode(source.x.encode(pack));  // as if it had been stored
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

// A warp for each tensor.
__global__ void commit_kernel(History history, int64_t position, const float* loss_scales) {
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

// Writes the scales of blocks that do not fit the lanes. The target points into the result.
Tensor scale_blocks_ahead(const Tensor& x, const QuantizedTensor& out, bool turned, Target& target) {
  if (!needs_own_pass(out)) return {};
  Tensor values = block_maxima(x, out, turned);
  launch(block_scales_kernel, {ceil_div(values.elements(), kThreads)}, target, values.data<float>(),
         values.elements());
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
    quantize_fused({x}, amax, options, {}, {out, {}});
  }

  bool fuses(const QuantSpec& spec) const override {
    return spec.element.packed() && spec.zero_point == ZeroPoint::none;
  }

  void quantize_fused(const kernels::Activated& activated, const Tensor& amax,
                      const QuantizeOptions& over_columns, const QuantizeOptions& over_rows,
                      const kernels::Orientations& out) const override {
    const bool reads_twice = needs_own_pass(out.over_columns) || needs_own_pass(out.over_rows.matrix);
    const kernels::Activated x = reads_twice ? kernels::Activated{activated.value()} : activated;
    Target plain(out.over_columns, amax, over_columns);
    Target turned(out.over_rows.matrix, amax, over_rows);
    const std::array multipliers{scale_blocks_ahead(x.x, out.over_columns, false, plain),
                                 scale_blocks_ahead(x.x, out.over_rows.matrix, true, turned)};
    const Source source(x);
    const int64_t tiles = larger<int64_t>(ceil_div(source.rows, kTile), 1) * source.tiles_across;
    launch(source.activates ? quantize_kernel<true> : quantize_kernel<false>, {tiles}, source, plain, turned);
  }

  void dequantize(const QuantizedTensor& matrix, const Tensor& out) const override {
    matrix.spec.element.packed() ? decode_packed(matrix, true, out) : kernels::convert(matrix.codes, out);
  }

  void commit_scales(const kernels::DelayedScales& scales, int64_t position,
                     const Tensor& loss_scales) const override {
    launch(commit_kernel, {scales.history.rows(), kWarp},
           History{scales.observed.data<uint32_t>(), scales.history.data<float>(),
                   scales.targets.data<float>(), scales.is_gradient.data<int32_t>(),
                   scales.multipliers.data<float>(), scales.history.columns()},
           position, loss_scales.data<float>());
  }
};

}  // namespace
}  // namespace mantissa::cuda

MANTISSA_IMPLEMENT_ON_CUDA(QuantizeKernels, Quantize)
