// Each thread holds a patch of 8 by 8 values in its registers, so every row and every column of the patch is
// a pack. A kernel can then transpose a tensor without shared memory or barriers.
#pragma once

#include "kernels/cuda/activations.h"
#include "kernels/cuda/column_shares.h"
#include "kernels/cuda/combine.h"
#include "kernels/cuda/dense.h"

namespace mantissa::cuda {

// A warp's patches lie 8 across and 4 down. So a warp reads 128 bytes of each row, writes 32 codes of each
// column, and holds whole MX blocks in both directions.
constexpr int kLanesAcross = 8;
constexpr int kWarpColumns = kLanesAcross * kPack;
constexpr int kWarpRows = kWarp / kLanesAcross * kPack;
// A block's warps lie 2 by 2.
constexpr int kPatchThreads = 4 * kWarp;

template <DType Type>
struct Patch {
  __device__ Pack row(int index) const { return decode_as(Type, rows[index]); }
  __device__ Pack column(int index) const {
    return pack_of([&](int i) { return element_as(Type, rows[i], index); });
  }

  std::array<Stored, kPack> rows;
};

// How a patch is computed from the input tensors. The inputs are BF16 in every case but `fp32`.
enum class Origination : uint8_t { bf16, fp32, gelu, swiglu, gelu_backward, swiglu_backward };

// Returns how to compute `x` in patches. Empty if no `Origination` fits, or if the shape does not divide into
// whole warps of patches.
inline std::optional<Origination> origination_of(const kernels::Activated& x) {
  using enum Origination;
  const int64_t width = x.x.columns() / (x.activation.gated ? 2 : 1);
  if (x.x.rows() % kWarpRows != 0 || width % kWarpColumns != 0 || larger(x.x.rows(), x.x.columns()) > INT_MAX)
    return {};
  if (x.activation.is_none() && are_dense(DType::fp32, x.x)) return fp32;
  if (!are_dense(DType::bf16, x.x, x.gradient)) return {};
  if (x.activation.is_geglu()) return {};
  if (x.activation.gated) return x.gradient.defined() ? swiglu_backward : swiglu;
  if (x.activation.op == kernels::Unary::gelu_tanh) return x.gradient.defined() ? gelu_backward : gelu;
  return x.activation.op ? std::nullopt : std::optional(bf16);
}

template <Origination From>
struct PatchSource {
  static constexpr DType kType = From == Origination::fp32 ? DType::fp32 : DType::bf16;
  static constexpr bool kGated = From == Origination::swiglu || From == Origination::swiglu_backward;

  explicit PatchSource(const kernels::Activated& activated)
      : x(activated.x),
        gradient(activated.gradient),
        rows(activated.x.rows()),
        width(activated.x.columns() / (kGated ? 2 : 1)),
        blocks_across(ceil_div(width, int64_t{2} * kWarpColumns)) {}

  // The width of the result. SwiGLU's gradient is twice as wide: the gates' gradients, and then the ups'.
  __host__ __device__ uint32_t columns() const {
    return From == Origination::swiglu_backward ? 2 * width : width;
  }

  // Computes the result at this position, rounded as if it had been stored, and calls `use(patch, column)`.
  // SwiGLU's backward makes two calls, for the ups and for the gates.
  template <class Use>
  __device__ __forceinline__ void make(uint32_t row, uint32_t column, const Use& use) const {
    const uint32_t stride = kGated ? 2 * width : width;
    Patch<kType> first = fetch(x, stride, row, column);
    if constexpr (From == Origination::gelu) {
      replace(first, [&](int r) { return apply<&Tangent::value>(kernels::Unary::gelu_tanh, first.row(r)); });
    } else if constexpr (From == Origination::gelu_backward) {
      const Patch<kType> given = fetch(gradient, width, row, column);
      replace(first, [&](int r) { return chained(kernels::Unary::gelu_tanh, first.row(r), given.row(r)); });
    } else if constexpr (From == Origination::swiglu) {
      const Patch<kType> ups = fetch(x, stride, row, column + width);
      replace(first, [&](int r) { return swiglu(first.row(r), ups.row(r)); });
    } else if constexpr (From == Origination::swiglu_backward) {
      Patch<kType> ups = fetch(x, stride, row, column + width);
      const Patch<kType> given = fetch(gradient, width, row, column);
      replace(first, [&](int r) {
        const SwigluGradients at = swiglu_backward(first.row(r), ups.row(r), given.row(r));
        ups.rows[r] = encode_as(kType, at.ups);
        return at.gates;
      });
      use(ups, column + width);
    }
    use(first, column);
  }

  Dense<kType> x, gradient;
  uint32_t rows, width, blocks_across;

 private:
  __device__ static Patch<kType> fetch(const Dense<kType>& from, uint32_t stride, uint32_t row,
                                       uint32_t column) {
    const int64_t first = int64_t{row} * stride + column;
    Patch<kType> patch;
    unrolled([&](int r) { patch.rows[r] = from.fetch(first + int64_t{r} * stride); });
    return patch;
  }

  template <class Row>
  __device__ __forceinline__ static void replace(Patch<kType>& patch, const Row& new_row) {
    unrolled([&](int r) { patch.rows[r] = encode_as(kType, new_row(r)); });
  }
};

// Passes each patch to `sink.write(patch, row, column)`. Either every lane of a warp calls the sink, or none.
template <Origination From, class Sink>
__global__ void __launch_bounds__(kPatchThreads, 3)
    patch_kernel(const __grid_constant__ PatchSource<From> source, const __grid_constant__ Sink sink,
                 Floats shares) {
  const uint32_t top = (blockIdx.x / source.blocks_across * 2 + warp() / 2) * kWarpRows;
  const uint32_t left = (blockIdx.x % source.blocks_across * 2 + warp() % 2) * kWarpColumns;
  if (top >= source.rows || left >= source.width) return;
  const uint32_t row = top + lane() / kLanesAcross * kPack;
  source.make(row, left + lane() % kLanesAcross * kPack, [&](const auto& patch, uint32_t column) {
    sink.write(patch, row, column);
    if (!shares) return;
    const Pack sums = pack_of([&](int i) {
      const float own = sum_of(patch.column(i));
      const float half = own + from_lane_xor(own, kLanesAcross);
      return half + from_lane_xor(half, 2 * kLanesAcross);
    });
    if (row == top) shares.store(int64_t{top / kWarpRows} * source.columns() + column, kPack, sums);
  });
}

// Launches `patch_kernel`, and adds the sum of the result's rows to `column_sums` if that tensor is defined.
template <Origination From, class Sink>
void launch_patches(const kernels::Activated& x, const Sink& sink, const Tensor& column_sums) {
  const PatchSource<From> source(x);
  const ColumnShares shares(column_sums, source.rows / kWarpRows);
  launch_specialised(patch_kernel<From, Sink>,
                     {ceil_div(source.rows, int64_t{2} * kWarpRows) * source.blocks_across, kPatchThreads},
                     source, sink, shares.shares);
  add_shares({shares});
}

}  // namespace mantissa::cuda
