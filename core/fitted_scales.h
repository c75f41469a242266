#pragma once

// The rules that choose an NVFP4 block's E4M3 scale from all its values, and not from its amax alone. These
// functions define the rules, and the CPU's vector code gives the same bits.

#include <array>

#include "core/scale_rules.h"

namespace mantissa {

constexpr int kFittedBlock = 16;
using BlockMagnitudes = std::array<float, kFittedBlock>;

// The steps from the plain scale's code that `search` tries. On normal data, trying every code would lower
// the squared error by only 0.7% more.
constexpr int kSearchedScales = 5;
MANTISSA_HOST_DEVICE int searched_step(int index) { return index < 2 ? 2 * index - 1 : index + 2; }

constexpr uint32_t kE4M3One = 0x38;
constexpr int kE4M3MaxCode = 0x7E;
// Adding a value times this to itself leaves one mantissa bit of it.
constexpr float kE2M1Anchor = 0x1p22F;

// The E2M1 value nearest to a magnitude.
MANTISSA_HOST_DEVICE float nearest_e2m1(float magnitude) {
  const float clipped = smaller(magnitude, kE2M1Max), normal = larger(clipped, 1.0F);
  return fmaf(normal, -kE2M1Anchor, fmaf(normal, kE2M1Anchor, clipped));
}

struct TensorScaling {
  float multiplier, scale;
};

// The block's squared rounding error under a scale, in units of the tensor scale.
MANTISSA_HOST_DEVICE float squared_error(const BlockMagnitudes& block, uint32_t code, TensorScaling tensor) {
  const float scale = decode_minifloat(e4m3_element(), code),
              multiplier = e4m3_multiplier(code, tensor.scale);
  float sum = 0;
  for (const float value : block) {
    const float error = fmaf(-nearest_e2m1(value * multiplier), scale, value * tensor.multiplier);
    sum = fmaf(error, error, sum);
  }
  return sum;
}

struct FittedScale {
  uint32_t code;
  float multiplier;  // from the block's values to its elements
};

// MS-EDEN corrects the stored scale so that the rounded block's projection on the true one has the true
// length, and rounds that scale stochastically. The elements keep the scale from before the correction.
MANTISSA_HOST_DEVICE FittedScale eden_scale(const BlockMagnitudes& block, float amax, TensorScaling tensor,
                                            uint32_t noise) {
  const uint32_t nearest = e4m3_scale_code(amax, kEdenTop, tensor.multiplier);
  const uint32_t code = nearest == 0 ? kE4M3One : nearest;
  const float multiplier = e4m3_multiplier(code, tensor.scale);
  float squares = 0, products = 0;
  for (const float value : block) {
    const float scaled = value * multiplier;
    squares = fmaf(scaled, scaled, squares);
    products = fmaf(scaled, nearest_e2m1(scaled), products);
  }
  const float correction = products > 0 && is_finite(squares) ? squares / products : 1;
  const float corrected = correction * decode_minifloat(e4m3_element(), code);
  return {encode_minifloat(e4m3_element(), corrected, Rounding::stochastic, noise), multiplier};
}

// Only MS-EDEN reads `noise`. Of two scales with the same error, the one tried first wins.
MANTISSA_HOST_DEVICE FittedScale fit_scale(const BlockMagnitudes& block, ScaleRule rule, TensorScaling tensor,
                                           uint32_t noise) {
  uint32_t largest = 0;
  for (const float value : block) largest = larger(largest, bits_of(value));
  const float amax = float_of(largest);
  if (rule == ScaleRule::ms_eden) return eden_scale(block, amax, tensor, noise);
  const uint32_t plain = e4m3_scale_code(amax, kE2M1Max, tensor.multiplier);
  uint32_t best = plain;
  float least = squared_error(block, plain, tensor);
  for (int index = 0; index < (rule == ScaleRule::search ? kSearchedScales : 1); ++index) {
    const uint32_t code =
        rule == ScaleRule::search
            ? smaller(larger(static_cast<int>(plain) + searched_step(index), 0), kE4M3MaxCode)
            : e4m3_scale_code(amax, 4, tensor.multiplier);
    const float error = squared_error(block, code, tensor);
    best = error < least ? code : best;
    least = error < least ? error : least;
  }
  return {best, e4m3_multiplier(best, tensor.scale)};
}

}  // namespace mantissa
