// Decodes rows of a `QuantizedTensor` to FP32, for `dequantize` and for the GEMM's packing.

#if defined(MANTISSA_DECODE_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef MANTISSA_DECODE_INL_H
#undef MANTISSA_DECODE_INL_H
#else
#define MANTISSA_DECODE_INL_H
#endif

#include <bit>

#include "core/quantized_tensor.h"
#include "core/scale_rules.h"
#include "kernels/cpu/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace mantissa::cpu::HWY_NAMESPACE {

// One value for each block of a row, such as its scale, looked up for a vector of columns at a time.
class PerColumn {
 public:
  // How many floats the `spread` buffer needs for `count` columns.
  static int64_t room(int64_t count) { return count + kLanes; }

  // For `count` columns in blocks of `width`, which start `skipped` columns into the first block.
  PerColumn(int64_t width, int64_t skipped, int64_t count, float* spread)
      : width_(width),
        skipped_(skipped),
        count_(count),
        spread_(spread),
        shift_(width >= kLanes && std::has_single_bit<uint64_t>(width) ? std::countr_zero<uint64_t>(width)
                                                                       : 0) {}

  // `of_blocks` must outlive the look-ups. Blocks that are neither single columns nor whole vectors are
  // spread over their columns first.
  HWY_INLINE void set(const float* of_blocks) {
    values_ = shift_ > 0 || width_ == 1 ? of_blocks : spread_;
    for (int64_t start = -skipped_; values_ == spread_ && start < count_; start += width_) {
      const Floats value = splat(*of_blocks++);
      const int64_t end = std::min(start + width_, count_);
      for (int64_t i = std::max<int64_t>(start, 0); i < end; i += kLanes) store(value, spread_ + i);
    }
  }

  HWY_INLINE Floats at(int64_t column) const {
    return shift_ > 0 ? splat(values_[(skipped_ + column) >> shift_]) : load(values_ + column);
  }

 private:
  int64_t width_, skipped_, count_;
  float* spread_;
  int shift_;
  const float* values_ = nullptr;
};

// Decodes E4M3 codes that are neither negative nor NaN, as `with_minifloat_decoder` does.
HWY_INLINE Floats decode_e4m3_scales(Ints codes) {
  const Floats normal = as_floats(hn::ShiftLeft<20>(codes) + splat_bits(120 << 23));
  return hn::Min(normal, hn::MulSub(normal, splat(2), splat(0x1p-6F)));
}

// `read_block_scale` for a vector of one-byte scales.
HWY_INLINE Floats decode_scales(BlockScale format, const uint8_t* stored) {
  const Ints codes = hn::PromoteTo(kInts, hn::LoadU(kBytes, stored));
  if (format == BlockScale::e8m0) {
    const auto is_special = hn::Or(codes == splat_bits(0), codes == splat_bits(kE8M0Nan));
    return as_floats(hn::ShiftLeft<23>(codes) | hn::IfThenElseZero(is_special, splat_bits(1U << 22)));
  }
  const Ints magnitudes = codes & splat_bits(0x7F);
  const Ints bits = hn::IfThenElse(magnitudes == splat_bits(0x7F), splat_bits(kNanBits),
                                   as_ints(decode_e4m3_scales(magnitudes)));
  return as_floats(bits | hn::ShiftLeft<24>(codes ^ magnitudes));
}

template <class Use>
HWY_INLINE void with_minifloat_decoder(const ElementFormat& element, const Use& use) {
  const int gap = 8 - element.exponent_bits - element.spare_bits;
  const int dropped = 23 - element.mantissa_bits;
  const Ints field = splat_bits(((1U << (element.bits - 1)) - 1) << dropped);
  const Ints bias = splat_bits((126 + min_exponent(element)) << 23);
  const Floats smallest_normal = splat(power_of_two(min_exponent(element)));
  const Floats largest = splat(max_value(element));
  const bool has_specials = element.specials != ElementFormat::Specials::none;
  const bool has_infinity = element.specials == ElementFormat::Specials::ieee;
  use([=](Ints top) MANTISSA_INLINE {
    const Floats normal = as_floats((hn::ShiftRightSame(top, gap) & field) + bias);
    // Decoded as a normal number, a subnormal code gives the mean of its true value and the smallest normal
    // number. So the true value is 2 × normal - smallest_normal.
    Floats magnitude = hn::Min(normal, hn::MulSub(normal, splat(2), smallest_normal));
    if (has_specials) {
      const Floats special = normal | as_floats(splat_bits(has_infinity ? kInfinityBits : kNanBits));
      magnitude = hn::IfThenElse(magnitude > largest, special, magnitude);
    }
    return hn::CopySignToAbs(magnitude, as_floats(top));
  });
}

// Picks from sixteen lanes by the last four bits of each code. AVX-512 ignores the other bits by itself.
HWY_INLINE Floats look_up(Floats table, Ints codes) {
#if HWY_TARGET == HWY_AVX3
  return Floats{_mm512_maskz_permutexvar_ps(0xFFFF, codes.raw, table.raw)};
#else
  return hn::TableLookupLanes(table, hn::IndicesFromVec(kFloats, codes & splat_bits(15)));
#endif
}

// Calls `use` with a function that decodes a vector of codes, each held in the top bits of its lane.
template <class Use>
HWY_INLINE void with_decoder(const ElementFormat& element, const Use& use) {
  const int unused_bits = 32 - element.bits;
  alignas(64) static constexpr std::array<float, 16> kE2M1{0,     0.5F,  1,  1.5F,  2,  3,  4,  6,
                                                           -0.0F, -0.5F, -1, -1.5F, -2, -3, -4, -6};
  // Where one vector holds all sixteen values, a look-up takes a single instruction.
  const bool is_e2m1 = kLanes == 16 && element.bits == 4 && element.exponent_bits == 2 &&
                       element.mantissa_bits == 1 && element.specials == ElementFormat::Specials::none;
  if (element.kind == ElementFormat::Kind::minifloat && !is_e2m1) return with_minifloat_decoder(element, use);
  if (element.kind == ElementFormat::Kind::integer) {
    const Floats step = splat(power_of_two(-element.fraction_bits));
    return use([=](Ints top) MANTISSA_INLINE {
      return hn::ConvertTo(kFloats, hn::ShiftRightSame(top, unused_bits)) * step;
    });
  }
  const float* table = is_e2m1 ? kE2M1.data() : element.codebook.data();
  use([=](Ints top) MANTISSA_INLINE {
    const Ints code = shift_in_zeros(top, unused_bits);
    if constexpr (kLanes == 16) return look_up(load(table), code);
    return hn::GatherIndex(kFloats, table, code);
  });
}

// Decodes one range of columns, row by row. Applies the block scales, but not the tensor scale.
class RowDecoder {
 public:
  // How many floats the `scales` buffer needs for `count` columns.
  static int64_t room(int64_t count) { return 2 * PerColumn::room(count); }

  // The first column, `first`, must be a multiple of the lane count.
  RowDecoder(const QuantizedTensor& matrix, int64_t first, int64_t count, float* scales)
      : matrix_(matrix),
        element_(matrix.spec.element),
        block_(matrix.block()),
        first_(first),
        count_(count),
        stride_(matrix.codes.columns()),
        blocks_per_row_(ceil_div(matrix.columns, block_.columns)),
        first_block_(first / block_.columns),
        blocks_(ceil_div(first + count, block_.columns) - first_block_),
        // Only FP32 scales come with zero points, and they need no decoding, so the two can share memory.
        decoded_(scales + PerColumn::room(count)),
        scales_(block_.columns, first % block_.columns, count, scales),
        zero_points_(block_.columns, first % block_.columns, count, decoded_) {
    if (element_.packed()) prepare_unpacking();
  }

  // Returns a pointer to the stored row if the matrix is FP32, and null otherwise.
  const float* in_place(int64_t row) const {
    return (Values(matrix_.codes) + (row * stride_ + first_)).fp32();
  }
  bool is_fp32() const { return matrix_.codes.dtype() == DType::fp32; }
  int64_t stride() const { return stride_; }

  // Calls `sink(row, index, values)` with whole vectors. Lanes past the last column hold garbage.
  template <class Sink>
  HWY_INLINE void read(int64_t first_row, int64_t rows, const Sink& sink) {
    if (!element_.packed()) return read_plain(first_row, rows, sink);
    with_decoder(element_,
                 [&](const auto& value_of) MANTISSA_INLINE { read_packed(first_row, rows, sink, value_of); });
  }

 private:
  static constexpr hn::ScalableTag<uint8_t> kAllBytes{};
  static constexpr int64_t kLineFloats = 16;
  static constexpr int64_t kRowsAhead = 12;

  // Each lane fetches the two bytes that hold its code, and shifts the code to its top.
  void prepare_unpacking() {
    for (int lane = 0; lane < kLanes; ++lane) {
      const int byte = lane * element_.bits / 8;
      sources_[lane] = byte << 16 | (byte + 1) % 16 << 24;
      shifts_[lane] = 16 - element_.bits - lane * element_.bits % 8;
    }
  }

  template <class Sink>
  HWY_INLINE void read_plain(int64_t first_row, int64_t rows, const Sink& sink) const {
    const int64_t count = count_;
    const int64_t stride = stride_;
    Values values = Values(matrix_.codes) + (first_row * stride + first_);
    for (int64_t row = 0; row < rows; ++row, values = values + stride) {
      // Prefetch explicitly, since the hardware prefetcher does not follow short pieces of long rows.
      for (int64_t i = 0; i < count + kLineFloats; i += kLineFloats) values.prefetch(kRowsAhead * stride + i);
      for (int64_t i = 0; i < count; i += kLanes) sink(row, i, values.load(i));
    }
  }

  template <class Sink, class FromTopBits>
  HWY_INLINE void read_packed(int64_t first_row, int64_t rows, const Sink& sink,
                              const FromTopBits& value_of) {
    const Ints sources = hn::LoadU(kInts, sources_.data());
    const Ints shifts = hn::LoadU(kInts, shifts_.data());
    const int64_t count = count_;
    const int64_t vector_bytes = kLanes * element_.bits / 8;
    const bool has_scales = matrix_.block_scales.defined(), has_zero_points = matrix_.zero_points.defined();
    for (int64_t row = 0; row < rows; ++row) {
      if (has_scales) load_scales(first_row + row);
      const PerColumn scales = scales_, zero_points = zero_points_;
      const uint8_t* codes =
          matrix_.codes.data<uint8_t>() + (first_row + row) * stride_ + first_ * element_.bits / 8;
      for (int64_t i = 0; i < count; i += kLanes, codes += vector_bytes) {
        Floats elements = value_of(hn::TableLookupBytes(hn::LoadDup128(kAllBytes, codes), sources) << shifts);
        if (has_zero_points) elements = elements - zero_points.at(i);
        sink(row, i, has_scales ? elements * scales.at(i) : elements);
      }
    }
  }

  HWY_INLINE void load_scales(int64_t row) {
    if (row >= scaled_from_ && row < scaled_from_ + block_.rows) return;
    const int64_t block_row = block_.rows == 1 ? row : row / block_.rows;
    scaled_from_ = block_row * block_.rows;
    const int64_t first = block_row * blocks_per_row_ + first_block_;
    const BlockScale format = matrix_.spec.block_scale;
    if (matrix_.zero_points.defined()) zero_points_.set(matrix_.zero_points.data<float>() + first);
    if (format == BlockScale::fp32) return scales_.set(matrix_.block_scales.data<float>() + first);
    const uint8_t* stored = matrix_.block_scales.data<uint8_t>() + first;
    for (int64_t i = 0; i < blocks_; i += kLanes) store(decode_scales(format, stored + i), decoded_ + i);
    scales_.set(decoded_);
  }

  const QuantizedTensor& matrix_;
  const ElementFormat& element_;
  BlockShape block_;
  int64_t first_;
  int64_t count_;
  int64_t stride_;
  int64_t blocks_per_row_;
  int64_t first_block_;
  int64_t blocks_;
  float* decoded_;
  PerColumn scales_, zero_points_;
  int64_t scaled_from_ = INT64_MAX / 2;  // the first row of the blocks whose scales are loaded
  std::array<int32_t, kLanes> sources_{};
  std::array<int32_t, kLanes> shifts_{};
};

}  // namespace mantissa::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
