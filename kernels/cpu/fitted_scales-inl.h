// `fit_scale` of core/fitted_scales.h, for one block in each lane.

#if defined(MANTISSA_FITTED_SCALES_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef MANTISSA_FITTED_SCALES_INL_H
#undef MANTISSA_FITTED_SCALES_INL_H
#else
#define MANTISSA_FITTED_SCALES_INL_H
#endif

#include "core/fitted_scales.h"
#include "kernels/cpu/decode-inl.h"
#include "kernels/cpu/encode-inl.h"

HWY_BEFORE_NAMESPACE();
namespace mantissa::cpu::HWY_NAMESPACE {

// Vector i holds the magnitude of each block's value i.
using Blocks = std::array<Floats, kFittedBlock>;

// Reads `kLanes` blocks that lie one after another.
HWY_INLINE Blocks consecutive_blocks(const float* values) {
  Blocks blocks;
#pragma GCC unroll 16
  for (int i = 0; i < kFittedBlock; ++i) blocks[i] = hn::Abs(load(values + i * kLanes));
#pragma GCC unroll 4
  for (int round = 0; round < 4; ++round) {
    const Blocks mixed = blocks;
#pragma GCC unroll 8
    for (size_t i = 0; i < kFittedBlock / 2; ++i) {
      blocks[i] = hn::ConcatEven(kFloats, mixed[2 * i + 1], mixed[2 * i]);
      blocks[i + kFittedBlock / 2] = hn::ConcatOdd(kFloats, mixed[2 * i + 1], mixed[2 * i]);
    }
  }
  return blocks;
}

// E4M3 block scales under one tensor scale.
class E4M3Scales {
 public:
  struct Fitted {
    Ints codes;
    Floats multipliers;
  };

  explicit E4M3Scales(TensorScaling tensor) : tensor_(tensor), encoder_(e4m3_element()) {}

  // The codes of the scales that map each `amax` to `top`.
  HWY_INLINE Ints codes_for(Floats amax, float top) const {
    return encoder_.nearest(
        hn::IfThenElse(is_finite(amax), amax * splat(tensor_.multiplier / top), splat(kE4M3Max)));
  }

  HWY_INLINE Floats multipliers(Ints codes) const {
    return hn::Min(splat(1) / (decode_e4m3_scales(codes) * splat(tensor_.scale)), splat(kLargestFloat));
  }

  // `noise` is read only for MS-EDEN.
  HWY_NOINLINE Fitted fit(const Blocks& blocks, ScaleRule rule, const uint16_t* noise) const {
    Ints largest = hn::Zero(kInts);
    for (const Floats values : blocks) largest = hn::Max(largest, as_ints(values));
    const Floats amax = as_floats(largest);
    if (rule == ScaleRule::ms_eden) return eden(blocks, amax, load_halves(noise));
    const Ints plain = codes_for(amax, kE2M1Max);
    Ints best = plain;
    Floats least = squared_errors(blocks, plain);
    for (int index = 0; index < (rule == ScaleRule::search ? kSearchedScales : 1); ++index) {
      const Ints codes = rule == ScaleRule::search ? hn::Clamp(plain + splat_bits(searched_step(index)),
                                                               splat_bits(0), splat_bits(kE4M3MaxCode))
                                                   : codes_for(amax, 4);
      const Floats errors = squared_errors(blocks, codes);
      best = hn::IfThenElse(hn::RebindMask(kInts, errors < least), codes, best);
      least = hn::IfThenElse(errors < least, errors, least);
    }
    return {best, multipliers(best)};
  }

 private:
  static HWY_INLINE hn::Mask<hn::ScalableTag<float>> is_finite(Floats v) { return v <= splat(kLargestFloat); }

  static HWY_INLINE Floats nearest_e2m1(Floats magnitudes) {
    const Floats clipped = hn::Min(magnitudes, splat(kE2M1Max)), normal = hn::Max(clipped, splat(1));
    return hn::NegMulAdd(normal, splat(kE2M1Anchor), hn::MulAdd(normal, splat(kE2M1Anchor), clipped));
  }

  HWY_INLINE Floats squared_errors(const Blocks& blocks, Ints codes) const {
    const Floats scales = decode_e4m3_scales(codes), to_elements = multipliers(codes);
    Floats sums = zeros();
#pragma GCC unroll 16
    for (const Floats values : blocks) {
      const Floats errors =
          hn::NegMulAdd(nearest_e2m1(values * to_elements), scales, values * splat(tensor_.multiplier));
      sums = hn::MulAdd(errors, errors, sums);
    }
    return sums;
  }

  HWY_INLINE Fitted eden(const Blocks& blocks, Floats amax, Ints noise) const {
    const Ints nearest = codes_for(amax, kEdenTop);
    const Ints codes = hn::IfThenElse(nearest == splat_bits(0), splat_bits(kE4M3One), nearest);
    const Floats to_elements = multipliers(codes);
    Floats squares = zeros(), products = zeros();
#pragma GCC unroll 16
    for (const Floats values : blocks) {
      const Floats scaled = values * to_elements;
      squares = hn::MulAdd(scaled, scaled, squares);
      products = hn::MulAdd(scaled, nearest_e2m1(scaled), products);
    }
    const Floats corrections =
        hn::IfThenElse(hn::And(products > zeros(), is_finite(squares)), squares / products, splat(1));
    return {encoder_.stochastic(corrections * decode_e4m3_scales(codes), noise), to_elements};
  }

  TensorScaling tensor_;
  MinifloatEncoder encoder_;
};

}  // namespace mantissa::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
