#include "kernels/lean.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/lean.cpp"
#include <hwy/foreach_target.h>

#include "kernels/cpu/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace mantissa::cpu::HWY_NAMESPACE {
namespace {

using kernels::LeanArray;
using Form = LeanArray::Form;

constexpr int kGroup = LeanArray::kGroup;

// The plain loops in this file are vectorised by the compiler.
void encode_moments(const float* HWY_RESTRICT values, int64_t count, bool are_squares, float* scales,
                    int8_t* HWY_RESTRICT codes) {
  for (int64_t group = 0; group < count / kGroup; ++group, values += kGroup, codes += kGroup) {
    std::array<float, kGroup> own;
    Floats largest = zeros();
    for (int i = 0; i < kGroup; i += kLanes) {
      const Floats v = are_squares ? hn::Sqrt(load(values + i)) : load(values + i);
      largest = hn::Max(largest, hn::Abs(v));
      store(v, &own[i]);
    }
    const float amax = max_of(largest), to_share = amax >= kernels::kSmallestLeanScale ? 1 / amax : 0;
    scales[group] = to_share > 0 ? amax : 0;
    if (are_squares) {
      for (int i = 0; i < kGroup; ++i)
        codes[i] = static_cast<int8_t>(kernels::square_code(own[i] * to_share));
    } else {
      for (int i = 0; i < kGroup; ++i)
        codes[i] = static_cast<int8_t>(kernels::moment_code(own[i] * to_share));
    }
  }
}

void decode_moments(const int8_t* HWY_RESTRICT codes, int64_t count, bool are_squares, const float* scales,
                    float* HWY_RESTRICT values) {
  for (int64_t group = 0; group < count / kGroup; ++group, values += kGroup, codes += kGroup) {
    const float scale = scales[group];
    if (are_squares) {
      for (int i = 0; i < kGroup; ++i) values[i] = kernels::square_of(static_cast<uint8_t>(codes[i]), scale);
    } else {
      for (int i = 0; i < kGroup; ++i) values[i] = kernels::moment_of(codes[i], scale);
    }
  }
}

class Lean final : public kernels::LeanKernels {
 public:
  void encode(const Tensor& values, const LeanArray& array) const override {
    parallel_ranges(values.elements(), kTaskElements, [&](int64_t first, int64_t last) {
      const int64_t count = last - first;
      const float* HWY_RESTRICT from = values.data<float>() + first;
      int8_t* HWY_RESTRICT codes = array.codes.data<int8_t>() + first;
      if (array.form != Form::weights)
        return encode_moments(from, count, array.form == Form::square,
                              array.coarse.data<float>() + first / kGroup, codes);
      const Values coarse = Values(array.coarse) + first;
      float* HWY_RESTRICT rounded = scratch(count)[0];
      for (int64_t i = 0; i < count; i += kLanes) {
        coarse.store(i, load(from + i));
        store(coarse.load(i), rounded + i);
      }
      const int lost = kernels::lost_weight_bits(array.coarse.dtype());
      for (int64_t i = 0; i < count; ++i)
        codes[i] = static_cast<int8_t>(kernels::weight_code(from[i], rounded[i], lost));
    });
  }

  void decode(const LeanArray& array, const Tensor& values) const override {
    parallel_ranges(values.elements(), kTaskElements, [&](int64_t first, int64_t last) {
      const int64_t count = last - first;
      const int8_t* HWY_RESTRICT codes = array.codes.data<int8_t>() + first;
      float* HWY_RESTRICT to = values.data<float>() + first;
      if (array.form != Form::weights)
        return decode_moments(codes, count, array.form == Form::square,
                              array.coarse.data<float>() + first / kGroup, to);
      const Values coarse = Values(array.coarse) + first;
      for (int64_t i = 0; i < count; i += kLanes) store(coarse.load(i), to + i);
      const int lost = kernels::lost_weight_bits(array.coarse.dtype());
      for (int64_t i = 0; i < count; ++i) to[i] = kernels::weight_of(codes[i], to[i], lost);
    });
  }
};

}  // namespace

MANTISSA_IMPLEMENT(LeanKernels, Lean)

}  // namespace mantissa::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
MANTISSA_DISPATCH(LeanKernels)
#endif
