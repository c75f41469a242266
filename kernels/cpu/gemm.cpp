// The GEMM for operands in any format. Packing, which every fast GEMM does anyway, also decodes, so a
// low-precision operand never exists in FP32 outside the cache.

#include "kernels/gemm.h"

#include "core/check.h"
#include "kernels/cpu/gemm_route.h"
#include "kernels/cpu/gemm_tiling.h"
#include "kernels/cpu/onednn_gemm.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/gemm.cpp"
#include <hwy/foreach_target.h>

#include "kernels/cpu/decode-inl.h"
#include "kernels/cpu/multiply-inl.h"
#include "kernels/cpu/row_product.h"

HWY_BEFORE_NAMESPACE();
namespace mantissa::cpu::HWY_NAMESPACE {
namespace {

using kernels::GemmOptions;

// The reduction axis is cut into slabs of at most so many words, which alone decide the order of the sums.
constexpr int64_t kMaxDepth = 384;
// Rows of the left operand that are decoded together: whole patches, and whole vectors if transposed.
constexpr int64_t kStripRows = 48;

// Where sums go: out = sums × scale + bias + earlier.
struct Destination {
  Values out;
  int64_t out_stride;
  Values earlier;
  int64_t earlier_stride;
  const float* bias;
  float scale;

  Destination at(int64_t row, int64_t column) const {
    return {out + (row * out_stride + column),         out_stride,
            earlier + (row * earlier_stride + column), earlier_stride,
            bias == nullptr ? nullptr : bias + column, scale};
  }

  template <class Count>
  HWY_INLINE void write(int64_t row, int64_t column, Floats sum, Count count) const {
    sum = hn::MulAdd(sum, splat(scale), bias == nullptr ? zeros() : load(bias + column));
    if (earlier) sum = sum + load(earlier.fp32() + row * earlier_stride + column);
    out.store(row * out_stride + column, sum, count);
  }
};

HWY_NOINLINE void write_sums(const float* sums, int64_t stride, int64_t rows, int64_t columns,
                             const Destination to) {
  for (int64_t row = 0; row < rows; ++row) {
    for_lanes(columns, [&](int64_t i, auto count)
                           MANTISSA_INLINE { to.write(row, i, load(sums + row * stride + i), count); });
  }
}

Destination destination_of(const QuantizedTensor& a, const QuantizedTensor& b, const Tensor& out,
                           const GemmOptions& options) {
  const auto scale_of = [](const QuantizedTensor& m) {
    return m.tensor_scale.defined() ? m.tensor_scale.item() : 1;
  };
  return {out,
          out.columns(),
          options.accumulate ? Values(out) : Values(),
          out.columns(),
          options.bias.data<float>(),
          scale_of(a) * scale_of(b)};
}

// Computes one tile, slab by slab. A slab of the right operand is packed into panels that stay in the
// second-level cache, and each few rows of the left operand then meet all of those.
template <Word Kind>
class TileProduct {
 public:
  static constexpr int64_t kPerWord = Kind == Word::fp32 ? 1 : 2;

  TileProduct(const QuantizedTensor& a, const QuantizedTensor& b, const GemmOptions& options,
              const Tile& tile)
      : a_(a), b_(b), options_(options), tile_(tile), width_(round_up(tile.columns, kPatchColumns)) {}

  void compute(int64_t depth, int64_t slab, const Destination& result) {
    const bool needs_partial_sums = depth > slab && result.out.fp32() == nullptr;
    const auto [panels, strip, scales, partial_sums] =
        scratch(width_ * slab / kPerWord, kStripRows * slab / kPerWord,
                RowDecoder::room(std::max(width_, slab)), needs_partial_sums ? tile_.rows * width_ : 0);
    panels_ = panels;
    strip_ = strip;
    scales_ = scales;
    panel_floats_ = kPatchColumns * slab / kPerWord;
    Destination to = result;
    for (first_ = 0; first_ < depth; first_ += slab) {
      depth_ = std::min(slab, depth - first_);
      const bool keeps_fp32 = needs_partial_sums && first_ + depth_ < depth;
      to.out = keeps_fp32 ? Values(partial_sums) : result.out;
      to.out_stride = keeps_fp32 ? width_ : result.out_stride;
      options_.transpose_b ? pack_right_transposed() : pack_right();
      options_.transpose_a ? multiply_left_transposed(to) : multiply_left(to);
      to.earlier = to.out;
      to.earlier_stride = to.out_stride;
      to.bias = nullptr;
    }
  }

 private:
  static constexpr DType kDType = Kind == Word::fp32 ? DType::fp32 : DType::bf16;

  int64_t words() const { return ceil_div(depth_, kPerWord); }

  // The values are exact in BF16, so that is their upper half.
  static HWY_INLINE Ints upper_halves(Floats v) { return shift_in_zeros(as_ints(v), 16); }

  // Rows that run along the depth, with `stride` words from one to the next.
  HWY_NOINLINE void decode_along(RowDecoder& decoder, int64_t first, int64_t rows, int64_t stride) const {
    float* out = strip_;
    if constexpr (Kind == Word::fp32) {
      decoder.read(first, rows, [=](int64_t row, int64_t i, Floats v) MANTISSA_INLINE {
        store(v, out + row * stride + i);
      });
    } else {
      decoder.read(first, rows, [=](int64_t row, int64_t i, Floats v) MANTISSA_INLINE {
        store_lanes(kHalves, hn::TruncateTo(kHalves, hn::BitCast(kWords, upper_halves(v))),
                    out + row * stride + i / 2, Whole{});
      });
      for (int64_t row = 0; depth_ % 2 != 0 && row < rows; ++row)
        std::memset(reinterpret_cast<std::byte*>(out + row * stride) + 2 * depth_, 0, 2);
    }
  }

  // A row for each step of the depth. `place(word, i)` is where the vector at `i` goes.
  template <class Place>
  HWY_NOINLINE void decode_across(RowDecoder decoder, const Place place) const {
    decoder.read(first_, depth_, [=](uint64_t k, uint64_t i, Floats v) MANTISSA_INLINE {
      float* out = place(k / kPerWord, i);
      if constexpr (Kind == Word::bf16_pair)
        v = k % 2 == 0 ? as_floats(upper_halves(v))
                       : hn::OrAnd(load(out), v, as_floats(splat_bits(0xFFFF0000)));
      store(v, out);
    });
  }

  void pack_right() const {
    decode_across({b_, tile_.first_column, tile_.columns, scales_},
                  [panels = panels_, size = panel_floats_](uint64_t word, uint64_t i) MANTISSA_INLINE {
                    return panels + i / kPatchColumns * size + word * kPatchColumns + i % kPatchColumns;
                  });
  }

  HWY_NOINLINE void pack_right_transposed() const {
    RowDecoder decoder(b_, first_, depth_, scales_);
    const int64_t stride = round_up(words(), kLanes);
    for (int64_t column = 0; column < tile_.columns; column += kLanes) {
      float* out = panels_ + column / kPatchColumns * panel_floats_ + column % kPatchColumns;
      const int64_t count = std::min(kLanes, tile_.columns - column);
      if (decoder.is_stored_as(kDType) && count == kLanes) {
        transpose_rows(decoder.in_place(tile_.first_column + column), decoder.stride(), words(), out,
                       kPatchColumns);
        continue;
      }
      decode_along(decoder, tile_.first_column + column, count, stride);
      std::fill(strip_ + count * stride, strip_ + kLanes * stride, 0.0F);
      transpose_rows(strip_, stride, words(), out, kPatchColumns);
    }
  }

  void multiply_left(const Destination& to) const {
    RowDecoder decoder(a_, first_, depth_, scales_);
    const int64_t stride = round_up(words(), kLanes);
    for (int64_t row = 0; row < tile_.rows; row += kPatchRows) {
      const int64_t rows = std::min<int64_t>(kPatchRows, tile_.rows - row);
      if (decoder.is_stored_as(kDType)) {
        multiply_rows(decoder.in_place(tile_.first_row + row), decoder.stride(), 1, rows, to.at(row, 0));
      } else {
        decode_along(decoder, tile_.first_row + row, rows, stride);
        multiply_rows(strip_, stride, 1, rows, to.at(row, 0));
      }
    }
  }

  void multiply_left_transposed(const Destination& to) const {
    for (int64_t top = 0; top < tile_.rows; top += kStripRows) {
      const int64_t height = std::min(kStripRows, tile_.rows - top);
      decode_across({a_, tile_.first_row + top, height, scales_},
                    [strip = strip_](uint64_t word, uint64_t i)
                        MANTISSA_INLINE { return strip + word * kStripRows + i; });
      for (int64_t row = 0; row < height; row += kPatchRows) {
        multiply_rows(strip_ + row, 1, kStripRows, std::min<int64_t>(kPatchRows, height - row),
                      to.at(top + row, 0));
      }
    }
  }

  HWY_NOINLINE void multiply_rows(const float* a, int64_t a_row, int64_t a_step, int64_t rows,
                                  const Destination& to) const {
    Factors factors{a, a_row, a_step, panels_, kPatchColumns, words()};
    for (int64_t column = 0; column < tile_.columns; column += kPatchColumns, factors.b += panel_floats_) {
      const int64_t columns = std::min(kPatchColumns, tile_.columns - column);
      const Destination patch = to.at(0, column);
      for (int64_t row = 0; row < rows; ++row) {
        for (int64_t i = 0; i < columns; i += 16) patch.out.prefetch(row * patch.out_stride + i);
      }
      if (rows == kPatchRows && columns == kPatchColumns) {
        multiply_patch<Kind, kPatchRows, kPatchVectors>(factors, [&](const auto& sums) MANTISSA_INLINE {
          for_sums(sums, [patch](int64_t row, int64_t i, Floats sum)
                             MANTISSA_INLINE { patch.write(row, i, sum, Whole{}); });
        });
        continue;
      }
      std::array<float, kPatchRows * kPatchColumns> edge;
      multiply<Kind>(rows, ceil_div(columns, kLanes), factors, [&](const auto& sums) MANTISSA_INLINE {
        for_sums(sums, [&](int64_t row, int64_t i, Floats sum)
                           MANTISSA_INLINE { store(sum, &edge[row * kPatchColumns + i]); });
      });
      write_sums(edge.data(), kPatchColumns, rows, columns, patch);
    }
  }

  const QuantizedTensor& a_;
  const QuantizedTensor& b_;
  const GemmOptions& options_;
  const Tile& tile_;
  int64_t width_;
  int64_t first_ = 0;  // of the current slab
  int64_t depth_ = 0;
  int64_t panel_floats_ = 0;
  float* panels_ = nullptr;
  float* strip_ = nullptr;
  float* scales_ = nullptr;
};

template <Word Kind>
void multiply_in_tiles(const QuantizedTensor& a, const QuantizedTensor& b, const Tensor& out,
                       const GemmOptions& options, const Destination& result) {
  constexpr int64_t kPerWord = TileProduct<Kind>::kPerWord;
  const int64_t depth = options.transpose_a ? a.rows : a.columns;
  const int64_t slab =
      round_up(ceil_div(depth, ceil_div(depth, kMaxDepth * kPerWord)), QuantizedTensor::kRowPadding);
  const int64_t cached_columns = core_cache_bytes() / 2 / (slab / kPerWord * size_of(DType::fp32));
  const TileRules rules{
      .row_step = options.transpose_a ? kLanes : kPatchRows,
      .max_rows = 32 * kStripRows,
      .column_step = kPatchColumns,
      .max_columns = std::min<int64_t>(cached_columns / kPatchColumns * kPatchColumns, 1024)};
  for_each_tile(out.rows(), out.columns(), depth, rules, [&](const Tile& tile) {
    TileProduct<Kind>(a, b, options, tile).compute(depth, slab, result.at(tile.first_row, tile.first_column));
  });
}

class Gemm final : public kernels::GemmKernels {
 public:
  void gemm(const QuantizedTensor& a, const QuantizedTensor& b, const Tensor& out,
            const GemmOptions& options) const override {
    if (options.is_row_product(a)) return cpu::multiply_row(a, b, out, options);
    const Destination result = destination_of(a, b, out, options);
    const GemmRoute route = choose_gemm_route(a.spec, b.spec, kLanes);
    if (route == GemmRoute::own_fp32) return multiply_in_tiles<Word::fp32>(a, b, out, options, result);
#if HWY_TARGET == HWY_AVX3
    if (route == GemmRoute::own_bf16) return multiply_in_tiles<Word::bf16_pair>(a, b, out, options, result);
#endif
    onednn_multiply(a, b, options, dtype_of(route), [&](const Tile& tile, float* sums) {
      write_sums(sums, tile.columns, tile.rows, tile.columns, result.at(tile.first_row, tile.first_column));
    });
  }

  std::string path(const QuantSpec& a, const QuantSpec& b) const override {
    const GemmRoute route = choose_gemm_route(a, b, kLanes);
    const ElementFormat multiplied = element_of(dtype_of(route));
    const std::string_view decoded = a.element == multiplied && b.element == multiplied ? "" : "decoded to ";
    switch (route) {
      case GemmRoute::own_fp32:
        return fmt::format("{}FP32 on {}", decoded, kLanes == 16 ? "AVX-512" : "AVX2");
      case GemmRoute::own_bf16: return fmt::format("{}BF16 on AVX512-BF16", decoded);
      case GemmRoute::onednn_fp32: return fmt::format("{}FP32 on oneDNN", decoded);
      default: return fmt::format("{}BF16 on oneDNN ({})", decoded, bf16_instructions().value_or("emulated"));
    }
  }
};

}  // namespace

MANTISSA_IMPLEMENT(GemmKernels, Gemm)

}  // namespace mantissa::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
MANTISSA_DISPATCH(GemmKernels)
#endif
