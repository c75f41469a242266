// Decodes pages of a KV cache to FP32, for attention.

#if defined(MANTISSA_PAGE_DECODER_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef MANTISSA_PAGE_DECODER_INL_H
#undef MANTISSA_PAGE_DECODER_INL_H
#else
#define MANTISSA_PAGE_DECODER_INL_H
#endif

#include "kernels/cpu/decode-inl.h"

HWY_BEFORE_NAMESPACE();
namespace mantissa::cpu::HWY_NAMESPACE {

// Reads the keys or the values of one format. Any tensor scale is 1.
class PageDecoder {
 public:
  explicit PageDecoder(const QuantizedTensor& matrix)
      : matrix_(matrix),
        element_(matrix.spec.element),
        row_bytes_(matrix.codes.columns() * size_of(matrix.codes.dtype())),
        blocks_(matrix.block_scales.defined() ? matrix.block_scales.columns() : 0),
        block_shift_(blocks_ > 1 ? std::countr_zero<uint64_t>(matrix.block().columns) : 62) {
    if (element_.bits > 4) return;
    for (uint32_t code = 0; code < table_.size(); ++code)
      table_[code] = decode(element_, code % (1U << element_.bits));
    for (int lane = 0; lane < kLanes; ++lane) {
      sources_[lane] = lane * element_.bits / 8;
      shifts_[lane] = lane * element_.bits % 8;
    }
  }

  // The floats of `room` that a page of `rows` rows needs.
  int64_t room(int64_t rows) const { return 2 * (rows * blocks_ + kLanes); }

  // Decodes `rows` rows as they lie. Meanwhile it prefetches as many from `next` on.
  HWY_NOINLINE void read_rows(int64_t first, int64_t rows, int64_t next, float* out, int64_t stride,
                              float* room) const {
    const Scales scales = scales_of(first, rows, next, room);
    const std::byte *codes = matrix_.codes.data() + first * row_bytes_,
                    *ahead = matrix_.codes.data() + next * row_bytes_;
    const int64_t columns = matrix_.columns, row_bytes = row_bytes_, blocks = blocks_;
    const int shift = block_shift_;
    with_reader([&](const auto& read, const auto& /*read_across*/) MANTISSA_INLINE {
      for (int64_t row = 0; row < rows; ++row, codes += row_bytes, ahead += row_bytes, out += stride) {
        for (int64_t at = 0; at < row_bytes; at += kLine) __builtin_prefetch(ahead + at, 0, 2);
        for (int64_t i = 0; i < columns; i += kLanes) {
          Floats values = read(codes, i);
          const int64_t block = row * blocks + (i >> shift);
          if (scales.zero_points != nullptr) values = values - splat(scales.zero_points[block]);
          store(scales.factors != nullptr ? values * splat(scales.factors[block]) : values, out + i);
        }
      }
    });
  }

  // Decodes 16 slots from `slot` on, of a transposed page of `slots`, to a row for each channel.
  HWY_NOINLINE void read_transposed(int64_t first, int64_t slots, int64_t slot, int64_t next, float* out,
                                    int64_t stride, float* room) const {
    const float* factors = scales_of(first, slots, next, room).factors;
    const std::byte *codes = matrix_.codes.data() + first * row_bytes_,
                    *ahead = matrix_.codes.data() + next * row_bytes_;
    const int64_t channels = matrix_.columns, bytes_per_channel = slots * row_bytes_ / channels;
    const int shift = block_shift_;
    with_reader([&](const auto& /*read*/, const auto& read_across) MANTISSA_INLINE {
      for (int64_t channel = 0; channel < channels; ++channel, out += stride, ahead += bytes_per_channel) {
        __builtin_prefetch(ahead, 0, 2);
        for (int64_t i = 0; i < 16; i += kLanes) {
          const Floats values = read_across(codes, channel, slots, slot + i);
          store(factors != nullptr ? values * load(factors + (channel >> shift) * slots + slot + i) : values,
                out + i);
        }
      }
    });
  }

 private:
  static constexpr int64_t kLine = 64;

  struct Scales {
    const float *factors, *zero_points;
  };

  HWY_INLINE Scales scales_of(int64_t first, int64_t rows, int64_t next, float* room) const {
    const auto read = [&](const Tensor& stored, float* out) MANTISSA_INLINE -> const float* {
      if (!stored.defined()) return nullptr;
      const int64_t bytes = blocks_ * size_of(stored.dtype());
      for (int64_t at = 0; at < rows * bytes; at += kLine)
        __builtin_prefetch(stored.data() + next * bytes + at, 0, 2);
      for (int64_t i = 0; i < rows * blocks_; i += kLanes) {
        store(stored.dtype() == DType::u8 ? decode_e4m3_scales(bytes_at(stored.data() + first * blocks_ + i))
                                          : Values(stored).load(first * blocks_ + i),
              out + i);
      }
      return out;
    };
    return {read(matrix_.block_scales, room), read(matrix_.zero_points, room + rows * blocks_ + kLanes)};
  }

  static HWY_INLINE Ints bytes_at(const std::byte* address) {
    return hn::PromoteTo(kInts, hn::LoadU(kBytes, reinterpret_cast<const uint8_t*>(address)));
  }

  // Calls `use` with two functions. One decodes a vector along a row, from an element on. The other decodes a
  // vector of one channel of a transposed page, from a slot on.
  template <class Use>
  HWY_INLINE void with_reader(const Use& use) const {
    const auto of_whole_bytes = [&](const auto read) MANTISSA_INLINE {
      use(read, [read](const std::byte* page, int64_t channel, int64_t slots, int64_t slot)
                    MANTISSA_INLINE { return read(page, channel * slots + slot); });
    };
    constexpr hn::Rebind<int8_t, hn::ScalableTag<float>> kSignedBytes;
    const auto signed_bytes = [](const std::byte* row, int64_t i) MANTISSA_INLINE {
      return hn::LoadU(decltype(kSignedBytes)(), reinterpret_cast<const int8_t*>(row) + i);
    };
    if (element_.bits == 32)
      return of_whole_bytes([](const std::byte* row, int64_t i)
                                MANTISSA_INLINE { return load(reinterpret_cast<const float*>(row) + i); });
    if (matrix_.codes.dtype() == DType::bf16)
      return of_whole_bytes([](const std::byte* row, int64_t i) MANTISSA_INLINE {
        return as_floats(hn::ShiftLeft<16>(load_halves(row + 2 * i)));
      });
    if (element_.bits == 16)
      return of_whole_bytes([](const std::byte* row, int64_t i)
                                MANTISSA_INLINE { return load_fp16(row + 2 * i); });
    if (element_.bits == 8 && element_.kind == ElementFormat::Kind::integer)
      return of_whole_bytes([=](const std::byte* row, int64_t i) MANTISSA_INLINE {
        return hn::ConvertTo(kFloats, hn::PromoteTo(kInts, signed_bytes(row, i)));
      });
    if (element_.bits == 8) {
      // E4M3's bits, moved into an FP16, give its value over 256.
      return of_whole_bytes([=](const std::byte* row, int64_t i) MANTISSA_INLINE {
        const auto wide = hn::BitCast(
            kHalves, hn::PromoteTo(hn::RebindToSigned<decltype(kHalves)>(), signed_bytes(row, i)));
        return from_fp16(hn::ShiftLeft<7>(wide) & hn::Set(kHalves, 0xBFFF)) * splat(256);
      });
    }
    element_.bits == 4 ? with_narrow_reader<4>(use) : with_narrow_reader<2>(use);
  }

  template <int Bits, class Use>
  HWY_INLINE void with_narrow_reader(const Use& use) const {
    const Floats table = load(table_.data());
    const auto value_of = [=, entries = table_.data()](Ints codes) MANTISSA_INLINE {
      if constexpr (kLanes == 16) return look_up(table, codes);
      return hn::GatherIndex(kFloats, entries, codes & splat_bits(15));
    };
    const Ints sources = hn::LoadU(kInts, sources_.data()), shifts = hn::LoadU(kInts, shifts_.data());
    use(
        [=](const std::byte* row, uint64_t i) MANTISSA_INLINE {
          const auto bytes = hn::LoadDup128(hn::ScalableTag<uint8_t>(),
                                            reinterpret_cast<const uint8_t*>(row) + i * Bits / 8);
          return value_of(hn::TableLookupBytes(bytes, sources) >> shifts);
        },
        [=](const std::byte* page, uint64_t channel, int64_t slots, int64_t slot) MANTISSA_INLINE {
          return value_of(bytes_at(page + channel * Bits / 8 * slots + slot) >>
                          splat_bits(channel * Bits % 8));
        });
  }

  const QuantizedTensor& matrix_;
  const ElementFormat& element_;
  int64_t row_bytes_, blocks_;
  int block_shift_;
  std::array<float, 16> table_{};
  std::array<int32_t, kLanes> sources_{}, shifts_{};
};

}  // namespace mantissa::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
