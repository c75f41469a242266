#pragma once

// Optimiser state in about a byte for each value, after FlashOptim (Gonzalez Ortiz and others, 2026).
// Encoding decoded values changes no byte, so a skipped step and a resume leave the state exactly as it was.

#include <cmath>

#include "core/host_device.h"
#include "core/tensor.h"

namespace mantissa::kernels {

struct LeanArray {
  static constexpr int kGroup = 64;

  // `weights` are their 16-bit rounding, in `coarse`, and the next 8 bits. For the other two, `coarse` holds
  // each group's largest value: a `moment` is companded, and a `square` is stored as its root. That scale is
  // FP32, because in BF16 a slow decay, such as a β₂ of 0.999, would always round back to where it was.
  enum class Form : uint8_t { weights, moment, square };

  Form form = Form::moment;
  Tensor codes{};  // u8, in whole groups
  Tensor coarse{};
};

// How many of FP32's low bits neither a weight's 16-bit rounding nor its byte holds.
constexpr int lost_weight_bits(DType coarse) { return coarse == DType::bf16 ? 8 : 5; }

// The byte counts steps of the FP32 code, so it never reaches the tie with the next 16-bit value.
MANTISSA_HOST_DEVICE int32_t weight_code(float weight, float coarse, int lost_bits) {
  const auto apart = static_cast<int32_t>(magnitude_bits(weight) - magnitude_bits(coarse));
  const int32_t steps = (apart + (1 << (lost_bits - 1)) - 1 + (apart >> lost_bits & 1)) >> lost_bits;
  return is_finite(coarse) ? smaller(larger(steps, -127), 127) : 0;
}

MANTISSA_HOST_DEVICE float weight_of(int32_t code, float coarse, int lost_bits) {
  return float_of(bits_of(coarse) + static_cast<uint32_t>(code * (1 << lost_bits)));
}

// A group whose largest value is below this is stored as zeros, so that no reciprocal overflows.
constexpr float kSmallestLeanScale = 0x1p-120F;

// `share` is the value over its group's amax. Small values get the finest steps.
MANTISSA_HOST_DEVICE int32_t moment_code(float share) {
  return static_cast<int32_t>(rintf(254 * share / (1 + fabsf(share))));
}

MANTISSA_HOST_DEVICE float moment_of(int32_t code, float scale) {
  const auto steps = static_cast<float>(code);
  return scale * (steps / (254 - fabsf(steps)));
}

// `share` is the value's root over its group's largest. A positive value never becomes zero, or Adam would
// divide by its epsilon alone.
MANTISSA_HOST_DEVICE int32_t square_code(float share) {
  return larger(static_cast<int32_t>(rintf(255 * share)), share > 0 ? 1 : 0);
}

MANTISSA_HOST_DEVICE float square_of(int32_t code, float scale) {
  const float root = scale * (static_cast<float>(code) / 255);
  return root * root;
}

// `values` are flat and FP32, and as many as the array's codes.
void encode_lean(const Tensor& values, const LeanArray& array);
void decode_lean(const LeanArray& array, const Tensor& values);

class LeanKernels {
 public:
  static const LeanKernels& cpu();
  static const LeanKernels& cuda();
  virtual ~LeanKernels() = default;

  virtual void encode(const Tensor& values, const LeanArray& array) const = 0;
  virtual void decode(const LeanArray& array, const Tensor& values) const = 0;
};

}  // namespace mantissa::kernels
