#pragma once

// The rules that turn an amax (largest magnitude) into a scale. Dequantising multiplies elements by a
// "scale", and quantising multiplies values by a "multiplier".

#include <cmath>
#include "core/codec.h"
#include "core/quant_spec.h"

namespace mantissa {

constexpr uint32_t kE8M0Nan = 255;
constexpr float kE4M3Max = 448;
constexpr float kE2M1Max = 6;
// MS-EDEN maps a block's amax a little past the largest element, since its correction undoes the clipping.
constexpr float kEdenTop = kE2M1Max / (0.93F * 17 / 16);

MANTISSA_HOST_DEVICE ElementFormat e4m3_element() {
  return minifloat(4, 3, ElementFormat::Specials::nan_only);
}

// The element magnitude that the amax is mapped to. For whole-number formats it is half a step past the top
// code, which spreads the range evenly over all codes.
MANTISSA_HOST_DEVICE float full_scale(const ElementFormat& element) {
  const bool whole_numbers = element.kind == ElementFormat::Kind::integer && element.fraction_bits == 0;
  return max_value(element) + (whole_numbers ? 0.5F : 0.0F);
}

// The largest scale under which no element decodes to infinity.
MANTISSA_HOST_DEVICE float scale_ceiling(float element_max) { return 0x1.FFFFF8p127F / element_max; }

MANTISSA_HOST_DEVICE float decode_e8m0(uint32_t code) {
  // The code is FP32's exponent field. Code 0 (the subnormal 2^-127) and code 255 (NaN) also need the top
  // mantissa bit.
  return float_of((code << 23) | (code == 0 || code == kE8M0Nan ? 1U << 22 : 0));
}

// 1 / decode_e8m0(code), exactly.
MANTISSA_HOST_DEVICE float e8m0_multiplier(uint32_t code) { return decode_e8m0((254 - code) & 0xFFU); }

// The E8M0 scale code for a block. An all-zero block gets code 0, and a non-finite amax gets the NaN code.
// The scale is capped, even under `ceil`, so that every element decodes to a finite value.
MANTISSA_HOST_DEVICE uint32_t e8m0_code(float amax, float element_max, ScaleRule rule) {
  const int max_exponent = static_cast<int>(bits_of(element_max) >> 23) - 127;
  const int floor_code = smaller(larger(static_cast<int>(bits_of(amax) >> 23) - max_exponent, 0), 254);
  const float next_power = power_of_two(max_exponent + 1);
  const float tolerated = rule == ScaleRule::ceil ? element_max : (element_max + next_power) / 2;
  const int clips = amax * e8m0_multiplier(floor_code) > tolerated ? 1 : 0;
  const int code =
      smaller(floor_code + (rule != ScaleRule::floor ? clips : 0), 254 - larger(max_exponent, 0));
  return is_finite(amax) ? code : kE8M0Nan;
}

// The value that a tensor's amax is mapped to: the element's full scale, times the largest E4M3 value if the
// format has E4M3 block scales. A fitted scale may exceed the plain one, which therefore ends at 256.
MANTISSA_HOST_DEVICE float tensor_target(const QuantSpec& spec) {
  if (is_fitted(spec.scale_rule)) return 256 * (spec.scale_rule == ScaleRule::ms_eden ? kEdenTop : kE2M1Max);
  return full_scale(spec.element) * (spec.block_scale == BlockScale::e4m3 ? kE4M3Max : 1.0F);
}

// The multiplier that maps `amax` to `target`. It is always finite and positive, and is 1 if `amax` is zero
// or not finite.
MANTISSA_HOST_DEVICE float tensor_multiplier(float amax, float target) {
  return amax > 0 && is_finite(amax) ? smaller(target / amax, kLargestFloat) : 1.0F;
}

MANTISSA_HOST_DEVICE float tensor_scale_of(float multiplier, float target) {
  return smaller(1.0F / multiplier, scale_ceiling(target));
}

// The E4M3 code of an NVFP4-style block scale, given the multiplier of the whole tensor.
MANTISSA_HOST_DEVICE uint32_t e4m3_scale_code(float amax, float element_max, float tensor_multiplier) {
  const float scale = is_finite(amax) ? amax * (tensor_multiplier / element_max) : kE4M3Max;
  // This avoids `encode`, whose codebook look-up would force the format into a GPU's slow local memory.
  if (magnitude_bits(scale) > kInfinityBits) return nan_code(e4m3_element());
  return encode_minifloat(e4m3_element(), scale, Rounding::nearest_even, 0);
}

MANTISSA_HOST_DEVICE float e4m3_multiplier(uint32_t code, float tensor_scale) {
  return smaller(1.0F / (decode_minifloat(e4m3_element(), code) * tensor_scale), kLargestFloat);
}

// A block's FP32 scale. Its lower bound keeps the multiplier, 1 / scale, finite.
MANTISSA_HOST_DEVICE float fp32_block_scale(float amax, const ElementFormat& element) {
  if (!is_finite(amax)) return 1.0F;
  const float reach = larger(full_scale(element), static_cast<float>(-element.lowest));
  return smaller(larger(amax / full_scale(element), kSmallestNormalFloat), scale_ceiling(reach));
}

struct AsymmetricGrid {
  float scale, zero_point;
};

// The scale and zero point that spread an integer format's codes from a block's minimum to its maximum.
MANTISSA_HOST_DEVICE AsymmetricGrid asymmetric_grid(float low, float high, int bits, ZeroPoint kind) {
  if (!is_finite(low) || !is_finite(high)) return {1, 0};
  const auto steps = static_cast<float>((1 << bits) - 1);
  const auto lowest = static_cast<float>(-(1 << (bits - 1)));
  if (kind == ZeroPoint::whole) {
    low = smaller(low, 0.0F);
    high = larger(high, 0.0F);
  }
  // This lower bound on the scale keeps the zero point of a nearly constant block small enough for 16 bits.
  const float floor = larger(larger(-low, high) * 0x1p-10F, kSmallestNormalFloat);
  const float scale = smaller(larger(high / steps - low / steps, floor),
                              scale_ceiling(kind == ZeroPoint::whole ? steps : 2048));
  const float zero_point = lowest - low / scale;
  return {scale, kind == ZeroPoint::whole ? smaller(rintf(zero_point), lowest + steps) : zero_point};
}

// Entry `index` of an array of stored block scales.
MANTISSA_HOST_DEVICE float read_block_scale(BlockScale format, const void* scales, int64_t index) {
  if (format == BlockScale::fp32) return static_cast<const float*>(scales)[index];
  const uint32_t code = static_cast<const uint8_t*>(scales)[index];
  return format == BlockScale::e8m0 ? decode_e8m0(code) : decode_minifloat(e4m3_element(), code);
}

}  // namespace mantissa
