#include "kernels/random.h"

#include <numbers>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/random.cpp"
#include <hwy/foreach_target.h>

#include <hwy/contrib/math/math-inl.h>

#include "kernels/cpu/noise-inl.h"

HWY_BEFORE_NAMESPACE();
namespace mantissa::cpu::HWY_NAMESPACE {
namespace {

// Maps the upper 23 bits of each word to a uniform value strictly between 0 and 1.
HWY_INLINE Floats uniform(Ints words) {
  return hn::MulAdd(hn::ConvertTo(kFloats, shift_in_zeros(words, 9)), splat(0x1p-23F), splat(0x1p-24F));
}

class Random final : public kernels::RandomKernels {
 public:
  void fill_normal(const Tensor& out, float deviation, const Noise& noise) const override {
    parallel_ranges(out.elements(), kTaskElements, [&](int64_t first, int64_t last) {
      const int64_t skipped = (noise.first + first) % 2;
      const int64_t pairs = round_up(ceil_div(skipped + last - first, 2), kLanes);
      const auto [memory, normals] = scratch(4 * pairs, 2 * pairs);
      draw_blocks(noise.stream, (noise.first + first) / 2, pairs, reinterpret_cast<uint64_t*>(memory));
      for (int64_t i = 0; i < pairs; i += kLanes) {
        std::array<Ints, 4> words;
        hn::LoadInterleaved4(kInts, reinterpret_cast<int32_t*>(memory) + 4 * i, words[0], words[1], words[2],
                             words[3]);
        const Floats radius = hn::Sqrt(splat(-2) * hn::Log(kFloats, uniform(words[0]))) * splat(deviation);
        const Floats angle = uniform(words[1]) * splat(2 * std::numbers::pi_v<float>);
        hn::StoreInterleaved2(radius * hn::Cos(kFloats, angle), radius * hn::Sin(kFloats, angle), kFloats,
                              normals + 2 * i);
      }
      std::copy_n(normals + skipped, last - first, out.data<float>() + first);
    });
  }

  void dropout(const Tensor& x, int32_t threshold, float scale, const Noise& noise,
               const Tensor& out) const override {
    parallel_ranges(x.elements(), kTaskElements, [&](int64_t first, int64_t last) {
      const uint16_t* draws = draw_noise(noise, first, last - first, scratch(noise_room(last - first))[0]);
      const Values from = Values(x) + first;
      const Values to = Values(out) + first;
      for_lanes(last - first, [&](int64_t i, auto count) MANTISSA_INLINE {
        const auto dropped = hn::RebindMask(kFloats, load_halves(draws + i) < splat_bits(threshold));
        to.store(i, hn::IfThenZeroElse(dropped, from.load(i) * splat(scale)), count);
      });
    });
  }
};

}  // namespace

MANTISSA_IMPLEMENT(RandomKernels, Random)

}  // namespace mantissa::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
MANTISSA_DISPATCH(RandomKernels)
#endif
