// FP32 vectors, with loads and stores that convert from and to every floating dtype. Like every `-inl.h`
// file, this one is compiled once per instruction set, so its include guard toggles.

#if defined(MANTISSA_SIMD_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef MANTISSA_SIMD_INL_H
#undef MANTISSA_SIMD_INL_H
#else
#define MANTISSA_SIMD_INL_H
#endif

#include <hwy/highway.h>

#include <cstring>
#include <type_traits>

#include "core/codec.h"
#include "core/tensor.h"
#include "kernels/cpu/scratch.h"
#include "kernels/cpu/team.h"

// Goes at the end of a kernel family's file. Defines `Family::cpu()`, which picks the implementation for the
// best instruction set at run time.
#ifndef MANTISSA_DISPATCH
#define MANTISSA_DISPATCH(Family)                                                                  \
  namespace mantissa::cpu {                                                                        \
  HWY_EXPORT(instance_of_##Family);                                                                \
  const kernels::Family& best_##Family() { return *HWY_DYNAMIC_DISPATCH(instance_of_##Family)(); } \
  }                                                                                                \
  const mantissa::kernels::Family& mantissa::kernels::Family::cpu() { return mantissa::cpu::best_##Family(); }

// Names the class that implements a kernel family for the instruction set being compiled.
#define MANTISSA_IMPLEMENT(Family, Class)         \
  const kernels::Family* instance_of_##Family() { \
    static const Class kInstance;                 \
    return &kInstance;                            \
  }

#define MANTISSA_INLINE __attribute__((always_inline))
#endif

HWY_BEFORE_NAMESPACE();
namespace mantissa::cpu::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

constexpr hn::ScalableTag<float> kFloats;
constexpr hn::ScalableTag<int32_t> kInts;
constexpr hn::ScalableTag<uint32_t> kWords;
constexpr hn::Rebind<uint16_t, hn::ScalableTag<float>> kHalves;
constexpr hn::Rebind<uint8_t, hn::ScalableTag<float>> kBytes;
using Floats = hn::Vec<hn::ScalableTag<float>>;
using Ints = hn::Vec<hn::ScalableTag<int32_t>>;
using Halves = hn::Vec<hn::Rebind<uint16_t, hn::ScalableTag<float>>>;

constexpr int64_t kLanes = hn::MaxLanes(kFloats);
// The lane count of a whole vector, as a type, so that the compiler can drop the code for partial vectors.
using Whole = std::integral_constant<int64_t, kLanes>;

HWY_INLINE Floats splat(float value) { return hn::Set(kFloats, value); }
HWY_INLINE Ints splat_bits(uint32_t bits) { return hn::Set(kInts, static_cast<int32_t>(bits)); }
HWY_INLINE Floats zeros() { return hn::Zero(kFloats); }
HWY_INLINE Ints as_ints(Floats v) { return hn::BitCast(kInts, v); }
HWY_INLINE Floats as_floats(Ints v) { return hn::BitCast(kFloats, v); }
HWY_INLINE Ints magnitude_of(Floats v) { return as_ints(hn::Abs(v)); }
HWY_INLINE float sum_of(Floats v) { return hn::GetLane(hn::SumOfLanes(kFloats, v)); }
HWY_INLINE float max_of(Floats v) { return hn::GetLane(hn::MaxOfLanes(kFloats, v)); }
HWY_INLINE int32_t max_of(Ints v) { return hn::GetLane(hn::MaxOfLanes(kInts, v)); }

HWY_INLINE Ints shift_in_zeros(Ints v, int bits) {
  return hn::BitCast(kInts, hn::ShiftRightSame(hn::BitCast(kWords, v), bits));
}

// Lanes from `count` on become `filler`.
template <class Count>
HWY_INLINE Floats first_lanes(Floats v, Count count, Floats filler = zeros()) {
  if constexpr (std::is_same_v<Count, Whole>) return v;
  return hn::IfThenElse(hn::FirstN(kFloats, count), v, filler);
}

// Calls `body(index, count)` for each vector of `length` elements; only the last may be short.
template <class Body>
HWY_INLINE void for_lanes(int64_t length, const Body& body) {
  int64_t index = 0;
  for (; index + kLanes <= length; index += kLanes) body(index, Whole{});
  if (index < length) body(index, length - index);
}

template <class Tag, class Count>
HWY_INLINE void store_lanes(Tag tag, hn::Vec<Tag> v, void* address, Count count) {
  using Lane = hn::TFromD<Tag>;
  if (count == kLanes) return hn::StoreU(v, tag, static_cast<Lane*>(address));
  std::array<Lane, kLanes> lanes;
  hn::StoreU(v, tag, lanes.data());
  std::memcpy(address, lanes.data(), count * sizeof(Lane));
}

HWY_INLINE Floats load(const float* address) { return hn::LoadU(kFloats, address); }
HWY_INLINE void store(Floats v, float* address) { hn::StoreU(v, kFloats, address); }
HWY_INLINE Ints load_halves(const void* address) {
  return hn::PromoteTo(kInts, hn::LoadU(kHalves, static_cast<const uint16_t*>(address)));
}

// Stores the low byte of each lane.
HWY_INLINE void store_bytes(Ints v, uint8_t* address) {
  hn::StoreU(hn::TruncateTo(kBytes, hn::BitCast(kWords, v)), kBytes, address);
}

// Rounds to the nearest BF16 and returns the codes. Highway's own conversion truncates.
HWY_INLINE Ints round_to_bf16(Floats v) {
  const Ints odd = hn::ShiftRight<16>(as_ints(v)) & splat_bits(1);
  const Ints rounded = shift_in_zeros(as_ints(v) + splat_bits(0x7FFF) + odd, 16);
  return hn::IfThenElse(hn::RebindMask(kInts, hn::IsNaN(v)), splat_bits(0x7FFF), rounded);
}

#if HWY_TARGET == HWY_AVX2 || HWY_TARGET == HWY_AVX3
constexpr hn::Rebind<hwy::float16_t, hn::ScalableTag<float>> kFp16;

HWY_INLINE Floats from_fp16(Halves codes) { return hn::PromoteTo(kFloats, hn::BitCast(kFp16, codes)); }
HWY_INLINE auto round_to_fp16(Floats v) { return hn::BitCast(kHalves, hn::DemoteTo(kFp16, v)); }
#else
// Without F16C, Highway's FP16 conversions neither round nor handle infinity, so use the scalar codec.
inline Floats from_fp16(Halves halves) {
  std::array<uint16_t, kLanes> codes;
  std::array<float, kLanes> values;
  hn::StoreU(halves, kHalves, codes.data());
  for (int lane = 0; lane < kLanes; ++lane) values[lane] = decode(element_of(DType::fp16), codes[lane]);
  return load(values.data());
}
inline auto round_to_fp16(Floats v) {
  std::array<float, kLanes> values;
  std::array<uint16_t, kLanes> codes;
  store(v, values.data());
  for (int lane = 0; lane < kLanes; ++lane) codes[lane] = encode(element_of(DType::fp16), values[lane]);
  return hn::LoadU(kHalves, codes.data());
}
#endif

HWY_INLINE Floats load_fp16(const void* address) {
  return from_fp16(hn::LoadU(kHalves, static_cast<const uint16_t*>(address)));
}

// A pointer into an array of any floating dtype. Loads may read past the array's end (see `Allocator`), and
// return zero in the lanes from `count` on.
class Values {
 public:
  Values() = default;
  Values(const Tensor& tensor) : data_(tensor.data()), dtype_(tensor.dtype()) {}
  Values(float* data) : data_(reinterpret_cast<std::byte*>(data)) {}

  explicit operator bool() const { return data_ != nullptr; }
  // Returns the address if the dtype is FP32, and null otherwise.
  float* fp32() const { return dtype_ == DType::fp32 ? reinterpret_cast<float*>(data_) : nullptr; }
  void prefetch(int64_t index) const { __builtin_prefetch((*this + index).data_); }

  // Calls `use` with a copy of this pointer. BF16 gets its own call, in which the dtype is a constant, so the
  // compiler can remove the dtype test from the loop.
  template <class Use>
  HWY_INLINE void with_known_dtype(const Use& use) const {
    Values known = *this;
    if (dtype_ != DType::bf16) return use(known);
    known.dtype_ = DType::bf16;
    use(known);
  }

  Values operator+(int64_t offset) const {
    Values moved = *this;
    if (data_ != nullptr) moved.data_ += offset * (dtype_ == DType::fp32 ? 4 : 2);
    return moved;
  }

  template <class Count = Whole>
  HWY_INLINE Floats load(int64_t index, Count count = {}) const {
    if (dtype_ == DType::fp32) return first_lanes(hn::LoadU(kFloats, fp32() + index), count);
    if (dtype_ == DType::fp16) return first_lanes(load_fp16(data_ + 2 * index), count);
    return first_lanes(as_floats(hn::ShiftLeft<16>(load_halves(data_ + 2 * index))), count);
  }

  template <class Count = Whole>
  HWY_INLINE void store(int64_t index, Floats v, Count count = {}) const {
    if (dtype_ == DType::fp32) return store_lanes(kFloats, v, data_ + 4 * index, count);
    if (dtype_ == DType::fp16) return store_lanes(kHalves, round_to_fp16(v), data_ + 2 * index, count);
    store_lanes(kHalves, hn::DemoteTo(kHalves, round_to_bf16(v)), data_ + 2 * index, count);
  }

 private:
  std::byte* data_ = nullptr;
  DType dtype_ = DType::fp32;
};

}  // namespace mantissa::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
