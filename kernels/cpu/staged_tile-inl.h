// A tile of a matrix, copied to FP32 scratch memory, where it is rotated and quantised without leaving the
// cache.

#if defined(MANTISSA_STAGED_TILE_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef MANTISSA_STAGED_TILE_INL_H
#undef MANTISSA_STAGED_TILE_INL_H
#else
#define MANTISSA_STAGED_TILE_INL_H
#endif

#include <bit>
#include <numeric>

#include "core/quantized_tensor.h"
#include "kernels/cpu/simd-inl.h"
#include "kernels/hadamard.h"

HWY_BEFORE_NAMESPACE();
namespace mantissa::cpu::HWY_NAMESPACE {

// The Hadamard transform across `Count` vectors that lie `step` floats apart, separately in each lane. Vector
// i is first multiplied by `factors[i]`, unless that is null.
template <int Count>
HWY_INLINE void butterflies(float* first, int64_t step, const float* factors) {
  constexpr int kLevels = std::countr_zero(unsigned{Count});
  std::array<Floats, Count> v;
#pragma GCC unroll 16
  for (int i = 0; i < Count; ++i)
    v[i] = factors != nullptr ? load(first + i * step) * splat(factors[i]) : load(first + i * step);
#pragma GCC unroll 4
  for (int level = 0; level < kLevels; ++level) {
#pragma GCC unroll 8
    for (int pair = 0; pair < Count / 2; ++pair) {
      const int stride = 1 << level, low = pair + (pair & -stride);
      const Floats sum = v[low] + v[low + stride];
      v[low + stride] = v[low] - v[low + stride];
      v[low] = sum;
    }
  }
#pragma GCC unroll 16
  for (int i = 0; i < Count; ++i) store(v[i], first + i * step);
}

// The same for `count` rows, in each of the first `length` columns. Sixteen vectors fit in the registers, so
// a larger transform takes a second pass.
template <int Count = 16>
HWY_NOINLINE void across_rows(float* rows, int64_t step, int64_t length, int count, const float* factors) {
  if constexpr (Count > 2) {
    if (count < Count) return across_rows<Count / 2>(rows, step, length, count, factors);
  }
  for (int top = 0; top < count; top += Count) {
    for (int64_t i = 0; i < length; i += kLanes)
      butterflies<Count>(rows + top * step + i, step, factors != nullptr ? factors + top : nullptr);
  }
  for (int row = 0; count > Count && row < Count; ++row)
    across_rows(rows + row * step, Count * step, length, count / Count, nullptr);
}

template <int Stride = 1>
HWY_INLINE Floats across_lanes(Floats v, int size) {
  if constexpr (Stride < kLanes) {
    if (Stride >= size) return v;
    const Ints lanes = hn::Iota(kInts, 0);
    const Floats partner = hn::TableLookupLanes(v, hn::IndicesFromVec(kFloats, lanes ^ splat_bits(Stride)));
    const auto is_upper = hn::RebindMask(kFloats, hn::TestBit(lanes, splat_bits(Stride)));
    return across_lanes<2 * Stride>(hn::MulAdd(v, hn::IfThenElse(is_upper, splat(-1), splat(1)), partner),
                                    size);
  }
  return v;
}

// A Hadamard rotation along one axis, prepared for many tiles.
struct TileRotation {
  TileRotation(const kernels::Hadamard& matrix, int axis) : size(matrix.size), axis(axis) {
    for (int i = 0; size > 1 && i < kernels::Hadamard::kMaxSize; ++i)
      factors[i] = matrix.is_negated(i & (size - 1)) ? -matrix.norm() : matrix.norm();
  }

  int size, axis;
  std::array<float, kernels::Hadamard::kMaxSize>
      factors{};  // they repeat, since a vector may hold several groups
};

struct StagedTile {
  // Calls `use(tile)` in parallel for tiles that cover `x`, and cut neither a `block` nor a group of the
  // rotation. A tile has no memory until it is loaded.
  template <class Use>
  static void for_each(const Tensor& x, BlockShape block, const TileRotation& rotation, const Use& use) {
    constexpr int64_t kElements = kTaskElements / 2, kLeastColumns = 64;
    const int64_t rows = x.rows(), columns = x.columns();
    if (rows * columns == 0) return;
    const int64_t row_step = std::lcm<int64_t>(block.rows, rotation.axis == 0 ? rotation.size : 1);
    const int64_t column_step =
        std::lcm(block.columns,
                 std::max<int64_t>(rotation.axis == 1 ? rotation.size : 1, QuantizedTensor::kRowPadding));
    const int64_t width =
        std::min(round_up(std::max(kElements / row_step, kLeastColumns), column_step), columns);
    const int64_t height = round_up(ceil_div(kElements, width), row_step), across = ceil_div(columns, width);
    parallel_for(ceil_div(rows, height) * across, [&](int64_t task) {
      const int64_t top = task / across * height, left = task % across * width;
      use(StagedTile{top, std::min(height, rows - top), left, std::min(width, columns - left)});
    });
  }

  int64_t elements() const { return rows * stride; }

  // Copies the tile's values to `room`, with zeros after each row, and rotates them.
  HWY_NOINLINE void load_from(const Tensor& x, const TileRotation& rotation, float* room) {
    values = room;
    const int64_t count = columns, padded = stride, apart = x.columns();
    (Values(x) + (first_row * apart + first_column))
        .with_known_dtype([&](const Values first) MANTISSA_INLINE {
          for (int64_t row = 0, height = rows; row < height; ++row, room += padded) {
            for_lanes(count, [&](int64_t i, auto lanes)
                                 MANTISSA_INLINE { store(first.load(row * apart + i, lanes), room + i); });
            for (int64_t i = round_up(count, kLanes); i < padded; i += kLanes) store(zeros(), room + i);
          }
        });
    if (rotation.size == 1) return;
    if (rotation.axis == 1) return rotate_rows(rotation);
    for (int64_t top = 0; top + rotation.size <= rows; top += rotation.size)
      across_rows(values + top * stride, stride, stride, rotation.size, rotation.factors.data());
  }

  // The largest magnitude, as FP32 bits.
  int32_t amax() const {
    Ints largest = hn::Zero(kInts);
    for (int64_t i = 0; i < elements(); i += kLanes)
      largest = hn::Max(largest, magnitude_of(load(values + i)));
    return max_of(largest);
  }

  int64_t first_row, rows, first_column, columns;
  int64_t stride = round_up(columns, QuantizedTensor::kRowPadding);
  float* values = nullptr;

 private:
  HWY_NOINLINE void rotate_rows(const TileRotation& rotation) const {
    const int size = rotation.size;
    const int64_t rotated = columns / size * size;
    for (float* row = values; row < values + elements(); row += stride) {
      for_lanes(rotated, [&](uint64_t i, auto count) MANTISSA_INLINE {
        const Floats v = load(row + i);
        const Floats signed_values = v * load(&rotation.factors[i % kernels::Hadamard::kMaxSize]);
        store(first_lanes(across_lanes(signed_values, size), count, v), row + i);
      });
      for (int64_t i = 0; size > kLanes && i < rotated; i += size) {
        size == 2 * kLanes ? butterflies<2>(row + i, kLanes, nullptr)
                           : across_rows(row + i, kLanes, kLanes, size / static_cast<int>(kLanes), nullptr);
      }
    }
  }
};

}  // namespace mantissa::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
