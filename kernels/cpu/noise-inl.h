// Draws Philox random numbers for many counters at once.

#if defined(MANTISSA_NOISE_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef MANTISSA_NOISE_INL_H
#undef MANTISSA_NOISE_INL_H
#else
#define MANTISSA_NOISE_INL_H
#endif

#include "core/philox.h"
#include "kernels/cpu/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace mantissa::cpu::HWY_NAMESPACE {

// Writes the four words of each of `blocks` Philox blocks from `first` on, and of up to a vector's more. Each
// word is the low half of a 64-bit lane, so that one multiplication gives both halves of a product.
HWY_INLINE void draw_blocks(RandomStream stream, int64_t first, int64_t blocks, uint64_t* words) {
  constexpr hn::ScalableTag<uint64_t> kLongs;
  const auto times = [](auto v, uint32_t factor) MANTISSA_INLINE {
    return hn::MulEven(hn::BitCast(kWords, v), hn::Set(kWords, factor));
  };
  const auto joined = [&](auto low, auto high) MANTISSA_INLINE {
    return hn::OrAnd(hn::ShiftLeft<32>(high), low, hn::Set(kLongs, UINT32_MAX));
  };
  for (int64_t i = 0; i < blocks; i += kLanes / 2) {
    auto a = hn::Iota(kLongs, 0) + hn::Set(kLongs, first + i), b = hn::ShiftRight<32>(a);
    auto c = hn::Set(kLongs, stream.step), d = hn::ShiftRight<32>(c);
#pragma GCC unroll 10
    for (uint64_t round = 0; round < kPhiloxRounds; ++round) {
      const auto from_a = times(a, kPhiloxFirstFactor), from_c = times(c, kPhiloxSecondFactor);
      a = hn::ShiftRight<32>(from_c) ^ b ^ hn::Set(kLongs, stream.key + round * kPhiloxLowStep);
      c = hn::ShiftRight<32>(from_a) ^ d ^ hn::Set(kLongs, (stream.key >> 32) + round * kPhiloxHighStep);
      b = from_c;
      d = from_a;
    }
    hn::StoreInterleaved2(joined(a, b), joined(c, d), kLongs, words + 2 * i);
  }
}

// How many floats of scratch memory `draw_noise` needs.
constexpr int64_t noise_room(int64_t count) { return count / 2 + 16 + 2 * kLanes; }

// Draws 16 random bits for each of `count` elements from `first` on. The result points into `room`.
inline const uint16_t* draw_noise(const Noise& noise, int64_t first, int64_t count, float* room) {
  constexpr int64_t kPerBlock = RandomStream::kNoisePerBlock;
  const int64_t skipped = (noise.first + first) % kPerBlock;
  draw_blocks(noise.stream, (noise.first + first) / kPerBlock, ceil_div(skipped + count, kPerBlock),
              reinterpret_cast<uint64_t*>(room));
  return reinterpret_cast<const uint16_t*>(room) + skipped;
}

}  // namespace mantissa::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
