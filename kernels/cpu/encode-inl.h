// Vectorised versions of `encode` in core/codec.h, and the packing of their codes into a bit stream.

#if defined(MANTISSA_ENCODE_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef MANTISSA_ENCODE_INL_H
#undef MANTISSA_ENCODE_INL_H
#else
#define MANTISSA_ENCODE_INL_H
#endif

#include <cmath>

#include "kernels/cpu/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace mantissa::cpu::HWY_NAMESPACE {

HWY_INLINE auto is_nan(Floats v) { return hn::RebindMask(kInts, hn::IsNaN(v)); }

// Rounds stochastically. `fixed_point` is in quantisation steps, with `kNoiseBits` fraction bits.
HWY_INLINE Ints round_with_noise(Floats fixed_point, Ints noise) {
  return hn::ShiftRight<kNoiseBits>(hn::ConvertTo(kInts, fixed_point) + noise);
}

// Encodes minifloats that have fewer exponent bits than FP32.
class MinifloatEncoder {
 public:
  explicit MinifloatEncoder(const ElementFormat& format)
      : limit_(splat_bits(bits_of(max_value(format)) +
                          (format.packed() ? 0 : 1U << (23 - format.mantissa_bits)))),
        smallest_normal_(splat_bits(bits_of(power_of_two(min_exponent(format))))),
        dropped_(splat_bits(23 - format.mantissa_bits)),
        sign_(splat_bits(1U << (format.bits - 1))),
        nan_(splat_bits(nan_code(format))) {}

  HWY_INLINE Ints nearest(Floats v) const {
    const Ints magnitude = hn::Min(magnitude_of(v), limit_);
    const Ints binade = binade_of(magnitude);
    // At the power of two `anchor`, FP32's last bit is worth one quantisation step, so adding the anchor
    // rounds the magnitude to the nearest step.
    const Ints anchor = binade + hn::ShiftLeft<23>(dropped_);
    return assemble(v, binade, as_ints(as_floats(magnitude) + as_floats(anchor)) - anchor);
  }

  HWY_INLINE Ints stochastic(Floats v, Ints noise) const {
    const Ints magnitude = hn::Min(magnitude_of(v), limit_);
    const Ints binade = binade_of(magnitude);
    const Ints per_step = hn::ShiftLeft<23>(splat_bits(254 + 23 + kNoiseBits) - dropped_) - binade;
    return assemble(v, binade, round_with_noise(as_floats(magnitude) * as_floats(per_step), noise));
  }

 private:
  HWY_INLINE Ints binade_of(Ints magnitude) const {
    return hn::Max(magnitude & splat_bits(kInfinityBits), smallest_normal_);
  }

  HWY_INLINE Ints assemble(Floats v, Ints binade, Ints steps) const {
    const Ints code = ((binade - smallest_normal_) >> dropped_) + steps;
    return hn::IfThenElse(is_nan(v), nan_, hn::OrAnd(code, hn::BroadcastSignBit(as_ints(v)), sign_));
  }

  Ints limit_, smallest_normal_, dropped_, sign_, nan_;
};

// Encodes formats that are FP32 with a shorter mantissa. A BF16 code is the upper 16 bits; the other formats
// are stored as FP32 values.
class NarrowedEncoder {
 public:
  explicit NarrowedEncoder(const ElementFormat& format)
      : dropped_(23 - format.mantissa_bits), unstored_(format.bits == 16 ? 16 : 0) {}

  HWY_INLINE Ints nearest(Floats v) const {
    if (dropped_ == 0) return as_ints(v);
    const Ints odd = shift_in_zeros(as_ints(v), dropped_) & splat_bits(1);
    return truncate(v, splat_bits((1U << (dropped_ - 1)) - 1) + odd);
  }

  HWY_INLINE Ints stochastic(Floats v, Ints noise) const {
    return truncate(v, shift_in_zeros(noise, kNoiseBits - dropped_));
  }

 private:
  HWY_INLINE Ints truncate(Floats v, Ints nudge) const {
    const Ints nudged = hn::IfThenElse(is_nan(v), splat_bits(~kSignBit), as_ints(v) + nudge);
    return shift_in_zeros(nudged & splat_bits(~0U << dropped_), unstored_);
  }

  int dropped_, unstored_;
};

class IntegerEncoder {
 public:
  explicit IntegerEncoder(const ElementFormat& format)
      : per_step_(splat(power_of_two(format.fraction_bits))),
        lowest_(splat(static_cast<float>(format.lowest))),
        highest_(splat(static_cast<float>(max_code(format)))),
        field_(splat_bits((1U << format.bits) - 1)) {}

  HWY_INLINE Ints nearest(Floats v) const { return hn::NearestInt(clamped(v)) & field_; }

  HWY_INLINE Ints stochastic(Floats v, Ints noise) const {
    const Ints steps = round_with_noise(hn::Abs(clamped(v)) * splat(1 << kNoiseBits), noise);
    return hn::IfThenElse(hn::RebindMask(kInts, v < zeros()), hn::Neg(steps), steps) & field_;
  }

 private:
  HWY_INLINE Floats clamped(Floats v) const {
    return hn::Clamp(hn::IfThenZeroElse(hn::IsNaN(v), v) * per_step_, lowest_, highest_);
  }

  Floats per_step_, lowest_, highest_;
  Ints field_;
};

class CodebookEncoder {
 public:
  explicit CodebookEncoder(const ElementFormat& format) : values_(format.codebook) {
    for (uint32_t code = 0; code < thresholds_.size(); ++code) {
      const auto middle = static_cast<float>((double{values_[code]} + values_[code + 1]) / 2);
      thresholds_[code] = encode(format, middle) > code ? middle : std::nextafter(middle, kLargestFloat);
    }
  }

  HWY_INLINE Ints nearest(Floats v) const { return count_reached(v, thresholds_.data(), 15); }

  HWY_INLINE Ints stochastic(Floats v, Ints noise) const {
    const Ints below = count_reached(v, values_.data() + 1, 14);
    const Floats low = hn::GatherIndex(kFloats, values_.data(), below);
    const Floats high = hn::GatherIndex(kFloats, values_.data() + 1, below);
    const Floats fraction = hn::Min(hn::IfThenElseZero(v > low, (v - low) / (high - low)), splat(1));
    return below + round_with_noise(fraction * splat(1 << kNoiseBits), noise);
  }

 private:
  static HWY_INLINE Ints count_reached(Floats v, const float* ascending, int count) {
    Ints reached = hn::Zero(kInts);
    for (int i = 0; i < count; ++i)
      reached = reached - as_ints(hn::VecFromMask(kFloats, v >= splat(ascending[i])));
    return reached;
  }

  std::array<float, 16> values_;
  std::array<float, 15> thresholds_{};  // the smallest value that rounds above each code
};

// Calls `use` with a function `encode(values, index)`. It rounds stochastically with the draws from
// `noise[index]` on, or to nearest if `noise` is null.
template <class Encoder, class Use>
HWY_INLINE void with_rounding(const Encoder& encoder, const uint16_t* noise, const Use& use) {
  if (noise == nullptr)
    return use([encoder](Floats v, int64_t) MANTISSA_INLINE { return encoder.nearest(v); });
  use([encoder, noise](Floats v, int64_t index)
          MANTISSA_INLINE { return encoder.stochastic(v, load_halves(noise + index)); });
}

// The same, with the encoder of a packed element.
template <class Use>
HWY_INLINE void with_encoder(const ElementFormat& element, const uint16_t* noise, const Use& use) {
  if (element.kind == ElementFormat::Kind::integer) return with_rounding(IntegerEncoder(element), noise, use);
  if (element.kind == ElementFormat::Kind::codebook)
    return with_rounding(CodebookEncoder(element), noise, use);
  with_rounding(MinifloatEncoder(element), noise, use);
}

// Packs `count` codes of `bits` bits in place, from one byte each to a bit stream. `count` must be a multiple
// of 16, and the buffer needs one spare vector at its end.
inline void pack_codes(uint8_t* codes, int64_t count, int bits) {
  constexpr hn::ScalableTag<uint8_t> kAllBytes;
  if (bits == 4) {
    constexpr hn::ScalableTag<uint16_t> kPairs;
    constexpr hn::Half<decltype(kAllBytes)> kHalfBytes;
    for (int64_t i = 0; i < count; i += 4 * kLanes) {
      const auto pairs = hn::BitCast(kPairs, hn::LoadU(kAllBytes, codes + i));
      hn::StoreU(hn::TruncateTo(kHalfBytes, pairs | hn::ShiftRight<4>(pairs)), kHalfBytes, codes + i / 2);
    }
    return;
  }
  for (int64_t i = 0; i < count; i += 4 * kLanes) {
    const Ints four = hn::BitCast(kInts, hn::LoadU(kAllBytes, codes + i));
    const Ints pairs =
        (four & splat_bits(0x00FF00FF)) | shift_in_zeros(four & splat_bits(0xFF00FF00), 8 - bits);
    const Ints joined =
        (pairs & splat_bits(0xFFFF)) | shift_in_zeros(pairs & splat_bits(0xFFFF0000), 16 - 2 * bits);
    hn::StoreU(hn::BitCast(kAllBytes, joined), kAllBytes, codes + i);
  }
  constexpr hn::Full128<uint8_t> kBlock;
  const int word_bytes = bits / 2;
  std::array<uint8_t, 16> used_bytes{};
  for (int i = 0; i < 4 * word_bytes; ++i) used_bytes[i] = i / word_bytes * 4 + i % word_bytes;
  const auto gather = hn::LoadU(kBlock, used_bytes.data());
  for (int64_t i = 0; i < count / 16; ++i) {
    hn::StoreU(hn::TableLookupBytes(hn::LoadU(kBlock, codes + 16 * i), gather), kBlock,
               codes + 4 * i * word_bytes);
  }
}

}  // namespace mantissa::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
