// The GEMM for operands in any format. Operands are decoded as they are packed into panels, which every fast
// GEMM does anyway, so a low-precision operand exists in FP32 only in the cache.

#include "kernels/gemm.h"

#include "core/check.h"
#include "kernels/cpu/byte_product.h"
#include "kernels/cpu/gemm_route.h"
#include "kernels/cpu/gemm_tiling.h"
#include "kernels/cpu/integer_gemm.h"
#include "kernels/cpu/onednn_gemm.h"
#include "kernels/cpu/row_product.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/gemm.cpp"
#include <hwy/foreach_target.h>

#include "kernels/cpu/decode-inl.h"
#include "kernels/cpu/multiply-inl.h"

HWY_BEFORE_NAMESPACE();
namespace mantissa::cpu::HWY_NAMESPACE {
namespace {

using kernels::GemmOptions;

// The reduction axis is cut into slabs of at most this depth. Only the slabs decide the order of the sums.
constexpr int64_t kMaxDepth = 384;
// How many rows of a transposed left operand are decoded at once: a multiple of `kPatchRows` and `kLanes`.
constexpr int64_t kStripRows = 48;
// A patch of such a strip is copied with this stride, so that it stays in L1 while it meets every panel.
constexpr int64_t kPackedRows = 8;

// Where and how the sums are written: out = sums × scale + bias + earlier.
struct Destination {
  Values out;
  int64_t out_stride;
  Values earlier;
  int64_t earlier_stride;
  const float* bias;
  float scale;
  uint32_t kept_bits = ~0U;  // a mask on each FP32 result, to emulate truncated sums

  Destination at(int64_t row, int64_t column) const {
    return {out + (row * out_stride + column),
            out_stride,
            earlier + (row * earlier_stride + column),
            earlier_stride,
            bias == nullptr ? nullptr : bias + column,
            scale,
            kept_bits};
  }

  template <class Count>
  HWY_INLINE void write(int64_t row, int64_t column, Floats sum, Count count) const {
    sum = hn::MulAdd(sum, splat(scale), bias == nullptr ? zeros() : load(bias + column));
    if (earlier) sum = sum + load(earlier.fp32() + row * earlier_stride + column);
    out.store(row * out_stride + column, hn::And(sum, splat(float_of(kept_bits))), count);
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

// Computes one tile of the result, slab by slab. Each slab of the right operand is packed into panels that
// stay in the cache, and the left operand is multiplied by all the panels, a few rows at a time.
class TileProduct {
 public:
  TileProduct(const QuantizedTensor& a, const QuantizedTensor& b, const GemmOptions& options,
              const Tile& tile)
      : a_(a), b_(b), options_(options), tile_(tile), width_(round_up(tile.columns, kPatchColumns)) {}

  void compute(int64_t depth, int64_t slab, const Destination& result) {
    const bool needs_partial_sums = depth > slab && result.out.fp32() == nullptr;
    const auto [panels, strip, scales, partial_sums] =
        scratch(width_ * slab, (kStripRows + kPackedRows) * slab + kLanes,
                RowDecoder::room(std::max(width_, kMaxDepth)), needs_partial_sums ? tile_.rows * width_ : 0);
    panels_ = panels;
    strip_ = strip;
    scales_ = scales;
    panel_floats_ = kPatchColumns * slab;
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
  // Decodes `rows` rows into `out`, `stride` floats apart.
  HWY_NOINLINE static void decode_rows(RowDecoder& decoder, int64_t first, int64_t rows, float* out,
                                       int64_t stride) {
    decoder.read(first, rows,
                 [=](int64_t row, int64_t i, Floats v) MANTISSA_INLINE { store(v, out + row * stride + i); });
  }

  HWY_NOINLINE void pack_right() const {
    RowDecoder(b_, tile_.first_column, tile_.columns, scales_)
        .read(first_, depth_,
              [panels = panels_, size = panel_floats_](int64_t k, uint64_t i, Floats v) MANTISSA_INLINE {
                store(v, panels + i / kPatchColumns * size + k * kPatchColumns + i % kPatchColumns);
              });
  }

  HWY_NOINLINE void pack_right_transposed() const {
    RowDecoder decoder(b_, first_, depth_, scales_);
    const int64_t stride = round_up(depth_, kLanes);
    for (int64_t column = 0; column < tile_.columns; column += kLanes) {
      float* out = panels_ + column / kPatchColumns * panel_floats_ + column % kPatchColumns;
      const int64_t count = std::min(kLanes, tile_.columns - column);
      if (decoder.is_fp32() && count == kLanes) {
        transpose_rows(decoder.in_place(tile_.first_column + column), decoder.stride(), depth_, out,
                       kPatchColumns);
        continue;
      }
      decode_rows(decoder, tile_.first_column + column, count, strip_, stride);
      std::fill(strip_ + count * stride, strip_ + kLanes * stride, 0.0F);
      transpose_rows(strip_, stride, depth_, out, kPatchColumns);
    }
  }

  void multiply_left(const Destination& to) const {
    RowDecoder decoder(a_, first_, depth_, scales_);
    const int64_t stride = round_up(depth_, kLanes);
    for (int64_t row = 0; row < tile_.rows; row += kPatchRows) {
      const int64_t rows = std::min<int64_t>(kPatchRows, tile_.rows - row);
      if (decoder.is_fp32()) {
        multiply_rows(decoder.in_place(tile_.first_row + row), decoder.stride(), 1, rows, to.at(row, 0));
      } else {
        decode_rows(decoder, tile_.first_row + row, rows, strip_, stride);
        multiply_rows(strip_, stride, 1, rows, to.at(row, 0));
      }
    }
  }

  void multiply_left_transposed(const Destination& to) const {
    for (int64_t top = 0; top < tile_.rows; top += kStripRows) {
      const int64_t height = std::min(kStripRows, tile_.rows - top);
      RowDecoder decoder(a_, tile_.first_row + top, height, scales_);
      decode_rows(decoder, first_, depth_, strip_, kStripRows);
      for (int64_t row = 0; row < height; row += kPatchRows) {
        float* patch = strip_ + kStripRows * depth_ + kLanes;
        for (int64_t k = 0; k < depth_; ++k)
          std::memcpy(patch + k * kPackedRows, strip_ + k * kStripRows + row, kPackedRows * sizeof(float));
        multiply_rows(patch, 1, kPackedRows, std::min<int64_t>(kPatchRows, height - row),
                      to.at(top + row, 0));
      }
    }
  }

  HWY_NOINLINE void multiply_rows(const float* a, int64_t a_row, int64_t a_step, int64_t rows,
                                  const Destination& to) const {
    Factors factors{a, a_row, a_step, panels_, kPatchColumns, depth_};
    for (int64_t column = 0; column < tile_.columns; column += kPatchColumns, factors.b += panel_floats_) {
      const int64_t columns = std::min(kPatchColumns, tile_.columns - column);
      const Destination patch = to.at(0, column);
      for (int64_t row = 0; row < rows; ++row) {
        for (int64_t i = 0; i < columns; i += 16) patch.out.prefetch(row * patch.out_stride + i);
      }
      if (rows == kPatchRows && columns == kPatchColumns) {
        multiply_patch<kPatchRows, kPatchVectors>(factors, [&](const auto& sums) MANTISSA_INLINE {
          for_sums(sums, [patch](int64_t row, int64_t i, Floats sum)
                             MANTISSA_INLINE { patch.write(row, i, sum, Whole{}); });
        });
        continue;
      }
      std::array<float, kPatchRows * kPatchColumns> edge;
      multiply(rows, ceil_div(columns, kLanes), factors, [&](const auto& sums) MANTISSA_INLINE {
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
  int64_t first_ = 0;  // where the current slab starts on the reduction axis
  int64_t depth_ = 0;
  int64_t panel_floats_ = 0;
  float* panels_ = nullptr;
  float* strip_ = nullptr;
  float* scales_ = nullptr;
};

int64_t slab_for(int64_t depth, int64_t deepest) {
  return round_up(ceil_div(depth, ceil_div(depth, deepest)), QuantizedTensor::kRowPadding);
}

void multiply_in_slabs(const QuantizedTensor& a, const QuantizedTensor& b, const Tensor& out,
                       const GemmOptions& options, int64_t deepest_slab, const Destination& result) {
  const int64_t depth = options.transpose_a ? a.rows : a.columns;
  const int64_t slab = slab_for(depth, deepest_slab);
  const int64_t cached_columns = panel_bytes() / (slab * size_of(DType::fp32));
  const TileRules rules{
      .row_step = options.transpose_a ? kLanes : kPatchRows,
      .max_rows = 32 * kStripRows,
      .column_step = kPatchColumns,
      .max_columns = std::min<int64_t>(cached_columns / kPatchColumns * kPatchColumns, 1024)};
  for_each_tile(out.rows(), out.columns(), depth, rules, [&](const Tile& tile) {
    TileProduct(a, b, options, tile).compute(depth, slab, result.at(tile.first_row, tile.first_column));
  });
}

// Emulates the fast accumulation of FP8 tensor cores: the running sums are truncated, and the scales and the
// bias are applied afterwards.
void multiply_fast(const QuantizedTensor& a, const QuantizedTensor& b, const Tensor& out,
                   const GemmOptions& options, const Destination& result) {
  const int64_t columns = out.columns();
  const Tensor sums = Tensor::empty(out.shape());
  multiply_in_slabs(a, b, out, options, kernels::kFastSumTerms,
                    {sums, columns, Values(), columns, nullptr, 1, ~0U << (23 - kernels::kFastSumBits)});
  parallel_ranges(out.rows(), rows_per_task(columns), [&](int64_t first, int64_t last) {
    write_sums(sums.data<float>() + first * columns, columns, last - first, columns, result.at(first, 0));
  });
}

class Gemm final : public kernels::GemmKernels {
 public:
  void gemm(const QuantizedTensor& a, const QuantizedTensor& b, const Tensor& out,
            const GemmOptions& options) const override {
    if (options.is_generating(a) && cpu::multiply_bytes(a, b, out, options.bias)) return;
    if (options.is_row_product(a) &&
        cpu::multiply_rows(a, b, out, options.bias, slab_for(a.columns, kMaxDepth)))
      return;
    const Destination result = destination_of(a, b, out, options);
    if (options.batch_invariant) return multiply_in_slabs(a, b, out, options, kMaxDepth, result);
    if (options.fast_accumulation && kernels::accumulate_fast(a.spec, b.spec))
      return multiply_fast(a, b, out, options, result);
    const auto finish = [&](const Tile& tile, const float* sums, int64_t stride) {
      write_sums(sums, stride, tile.rows, tile.columns, result.at(tile.first_row, tile.first_column));
    };
    const GemmRoute route = route_for(options.transpose_a ? a.spec.transposed() : a.spec,
                                      options.transpose_b ? b.spec : b.spec.transposed());
    if (route == GemmRoute::own_integers) return integer_multiply(a, b, options, finish);
    if (route != GemmRoute::own_fp32)
      return onednn_multiply(a, b, options, route == GemmRoute::onednn_bf16 ? DType::bf16 : DType::fp32,
                             finish);
    multiply_in_slabs(a, b, out, options, kMaxDepth, result);
  }

  std::string path(const QuantSpec& a, const QuantSpec& b) const override {
    const GemmRoute route = route_for(a, b);
    if (route == GemmRoute::own_integers) return "decoded to 8-bit integers on AVX-512 VNNI";
    const bool in_bf16 = route == GemmRoute::onednn_bf16;
    const ElementFormat multiplied = element_of(in_bf16 ? DType::bf16 : DType::fp32);
    const char* engine =
        route == GemmRoute::own_fp32 ? HWY_TARGET == HWY_AVX3 ? "AVX-512" : "AVX2" : "oneDNN";
    return fmt::format("{}{} {}{}", a.element == multiplied && b.element == multiplied ? "" : "decoded to ",
                       in_bf16 ? "BF16 on" : "FP32 on", engine,
                       in_bf16 ? fmt::format(" ({})", bf16_instructions().value_or("emulated")) : "");
  }

 private:
  static GemmRoute route_for(const QuantSpec& a, const QuantSpec& b) {
    return choose_gemm_route(a, b, HWY_TARGET == HWY_AVX2 || HWY_TARGET == HWY_AVX3);
  }
};

}  // namespace

MANTISSA_IMPLEMENT(GemmKernels, Gemm)

}  // namespace mantissa::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
MANTISSA_DISPATCH(GemmKernels)
#endif
