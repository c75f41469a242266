// The micro-kernel that the GEMM and attention share: a matrix product whose result, a patch, fits in the
// vector registers. Also the transposition that prepares its operands.

#if defined(MANTISSA_MULTIPLY_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef MANTISSA_MULTIPLY_INL_H
#undef MANTISSA_MULTIPLY_INL_H
#else
#define MANTISSA_MULTIPLY_INL_H
#endif

#include "kernels/cpu/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace mantissa::cpu::HWY_NAMESPACE {

// A patch of the result takes three quarters of the vector registers.
constexpr int kPatchRows = 6;
constexpr int kPatchVectors = HWY_TARGET == HWY_AVX3 ? 4 : 2;
constexpr int64_t kPatchColumns = kPatchVectors * kLanes;

// Element (row, k) of the left factor is a[row × a_row + k × a_step]. The left factor is read one scalar at a
// time, so any strides work. Row k of the right factor is contiguous and starts at b + k × b_step.
struct Factors {
  const float* a;
  int64_t a_row;
  int64_t a_step;
  const float* b;
  int64_t b_step;
  int64_t depth;
  // If not null, the sums go on from these, whose rows are `start_stride` apart.
  const float* start = nullptr;
  int64_t start_stride = 0;
};

template <int Rows, int Vectors, class Finish>
HWY_NOINLINE void multiply_patch(const Factors& factors, const Finish& finish) {
  std::array<std::array<Floats, Vectors>, Rows> sums;
#pragma GCC unroll 24
  for (int i = 0; i < Rows * Vectors; ++i)
    sums[i / Vectors][i % Vectors] =
        factors.start == nullptr
            ? zeros()
            : load(factors.start + i / Vectors * factors.start_stride + i % Vectors * kLanes);
  const float* a = factors.a;
  const float* b = factors.b;
  const int64_t a_row = factors.a_row;
  const int64_t a_step = factors.a_step;
  const int64_t b_step = factors.b_step;
  int64_t remaining = factors.depth;
  do {
    std::array<Floats, Vectors> right;
#pragma GCC unroll 4
    for (int v = 0; v < Vectors; ++v) right[v] = load(b + v * kLanes);
#pragma GCC unroll 6
    for (int row = 0; row < Rows; ++row) {
      const Floats left = splat(a[row * a_row]);
#pragma GCC unroll 4
      for (int v = 0; v < Vectors; ++v) sums[row][v] = hn::MulAdd(left, right[v], sums[row][v]);
    }
    a += a_step;
    b += b_step;
  } while (--remaining > 0);
  finish(sums);
}

// Calls `each(row, column, sum)` for every vector of a patch, unrolled so that the sums stay in registers.
template <size_t Rows, size_t Vectors, class Each>
HWY_INLINE void for_sums(const std::array<std::array<Floats, Vectors>, Rows>& sums, const Each& each) {
#pragma GCC unroll 24
  for (size_t i = 0; i < Rows * Vectors; ++i)
    each(i / Vectors, i % Vectors * kLanes, sums[i / Vectors][i % Vectors]);
}

// Computes a patch of up to `Rows` by `Vectors`, and passes its sums to `finish`. The depth must not be 0.
template <int Rows = kPatchRows, int Vectors = kPatchVectors, class Finish>
HWY_INLINE void multiply(int64_t rows, int64_t vectors, const Factors& factors, const Finish& finish) {
  if constexpr (Rows > 1) {
    if (rows < Rows) return multiply<Rows - 1, Vectors>(rows, vectors, factors, finish);
  }
  if constexpr (Vectors > 1) {
    if (vectors < Vectors) return multiply<Rows, Vectors - 1>(Rows, vectors, factors, finish);
  }
  multiply_patch<Rows, Vectors>(factors, finish);
}

// What a product does with the sums that are in its place already. `resume` adds its terms to them one by
// one.
enum class Sums : uint8_t { replace, add, resume };

// Computes a × b into `out`, each row of which must be padded to whole vectors.
template <Sums Earlier>
void multiply_into(Factors factors, int64_t rows, int64_t columns, float* out, int64_t stride) {
  const float* b = factors.b;
  factors.start_stride = stride;
  for (int64_t top = 0; top < rows; top += kPatchRows, factors.a += kPatchRows * factors.a_row) {
    for (int64_t left = 0; left < columns; left += kPatchColumns) {
      factors.b = b + left;
      float* patch = out + top * stride + left;
      if (Earlier == Sums::resume) factors.start = patch;
      multiply(rows - top, ceil_div(columns - left, kLanes), factors,
               [patch, stride](const auto& sums) MANTISSA_INLINE {
                 for_sums(sums, [patch, stride](int64_t row, int64_t i, Floats sum) MANTISSA_INLINE {
                   float* place = patch + row * stride + i;
                   store(Earlier == Sums::add ? load(place) + sum : sum, place);
                 });
               });
    }
  }
}

// Fills one vector with four floats from each of several rows, which are `stride` apart.
template <class Tag>
HWY_INLINE auto load_quads(Tag tag, const float* first, int64_t stride) {
  if constexpr (hn::MaxLanes(Tag()) == 4) {
    return hn::LoadU(tag, first);
  } else {
    const hn::Half<Tag> half;
    constexpr int64_t kQuadsInHalf = hn::MaxLanes(Tag()) / 8;
    return hn::Combine(tag, load_quads(half, first + kQuadsInHalf * stride, stride),
                       load_quads(half, first, stride));
  }
}

// Transposes `kLanes` rows into one vector per column. The column count is rounded up to a multiple of 4.
HWY_INLINE void transpose_rows(const float* rows, int64_t stride, int64_t columns, float* out,
                               int64_t out_stride) {
  for (int64_t column = 0; column < columns; column += 4) {
    const auto quads = [&](int row) MANTISSA_INLINE {
      return load_quads(kFloats, rows + row * stride + column, 4 * stride);
    };
    const Floats r0 = quads(0), r1 = quads(1), r2 = quads(2), r3 = quads(3);
    const Floats even_low = hn::InterleaveLower(kFloats, r0, r2),
                 even_high = hn::InterleaveUpper(kFloats, r0, r2);
    const Floats odd_low = hn::InterleaveLower(kFloats, r1, r3),
                 odd_high = hn::InterleaveUpper(kFloats, r1, r3);
    store(hn::InterleaveLower(kFloats, even_low, odd_low), out + column * out_stride);
    store(hn::InterleaveUpper(kFloats, even_low, odd_low), out + (column + 1) * out_stride);
    store(hn::InterleaveLower(kFloats, even_high, odd_high), out + (column + 2) * out_stride);
    store(hn::InterleaveUpper(kFloats, even_high, odd_high), out + (column + 3) * out_stride);
  }
}

}  // namespace mantissa::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
