#include "kernels/cpu/byte_product.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/byte_product.cpp"
#include <hwy/foreach_target.h>

#include "kernels/cpu/weight_panel-inl.h"

HWY_BEFORE_NAMESPACE();
namespace mantissa::cpu::HWY_NAMESPACE {

#if HWY_TARGET == HWY_AVX2 || HWY_TARGET == HWY_AVX3
namespace {

constexpr int64_t kStep = 32;
constexpr int kVectors = 2;
constexpr int64_t kWidth = kVectors * kLanes;
constexpr int kMostRows = HWY_TARGET == HWY_AVX3 ? 6 : 2;
using Panel = WeightPanel<kWidth>;

bool has_vnni() { return HWY_TARGET == HWY_AVX3 && __builtin_cpu_supports("avx512vnni"); }

// Adds to each lane the products of its four unsigned bytes with four signed ones. Highway's releases in our
// distributions have no such operation. Without VNNI, the unsigned bytes must be below 128.
template <bool Vnni>
HWY_INLINE Ints add_quads(Ints sums, Ints unsigned_bytes, Ints signed_bytes) {
#if HWY_TARGET == HWY_AVX3
  if constexpr (Vnni) {
    // An intrinsic would let the compiler assume VNNI in all the code around it.
    asm("vpdpbusd %2, %1, %0" : "+v"(sums.raw) : "v"(unsigned_bytes.raw), "v"(signed_bytes.raw));
    return sums;
  }
  return sums + Ints{_mm512_madd_epi16(_mm512_maddubs_epi16(unsigned_bytes.raw, signed_bytes.raw),
                                       _mm512_set1_epi16(1))};
#else
  return sums + Ints{_mm256_madd_epi16(_mm256_maddubs_epi16(unsigned_bytes.raw, signed_bytes.raw),
                                       _mm256_set1_epi16(1))};
#endif
}

// One step of one input.
struct Step {
  std::array<int32_t, kStep / 4> quads;
  int32_t correction;  // undoes the offset that makes the weights unsigned
  float scale;
};

// A word of 4-bit weights is unpacked to its even elements and then its odd ones, so inputs are put in that
// order.
HWY_NOINLINE void prepare(const QuantizedTensor& a, int64_t row, int bits, Step* steps) {
  alignas(16) static constexpr std::array<uint8_t, 16> kEvenThenOdd{0, 2,  4,  6,  1, 3,  5,  7,
                                                                    8, 10, 12, 14, 9, 11, 13, 15};
  constexpr hn::FixedTag<uint8_t, 16> kHalfStep;
  constexpr hn::FixedTag<uint64_t, 2> kSums;
  const uint8_t* codes = a.codes.data<uint8_t>() + row * a.codes.columns();
  const float* scale = a.block_scales.defined()
                           ? a.block_scales.data<float>() + row * a.block_scales.columns()
                           : a.tensor_scale.data<float>();
  const int64_t block = a.block_scales.columns() > 1 ? a.block().columns : INT64_MAX;
  for (int64_t first = 0, in_block = 0; first < a.columns; first += kStep, ++steps) {
    auto sums = hn::Zero(kSums);
    for (const int64_t half : {0, 16}) {
      const auto bytes = hn::LoadU(kHalfStep, codes + first + half);
      sums = sums + hn::SumsOf8(bytes ^ hn::Set(kHalfStep, 0x80));
      hn::StoreU(bits == 4 ? hn::TableLookupBytes(bytes, hn::Load(kHalfStep, kEvenThenOdd.data())) : bytes,
                 kHalfStep, reinterpret_cast<uint8_t*>(steps->quads.data()) + half);
    }
    steps->correction =
        static_cast<int32_t>(128 * kStep - hn::GetLane(hn::SumOfLanes(kSums, sums))) * (1 << (bits - 1));
    steps->scale = *scale;
    if ((in_block += kStep) == block) std::tie(in_block, scale) = std::pair(0, scale + 1);
  }
}

struct Factors {
  const float *words, *scales;
  int64_t steps, steps_per_block;
  const Step* inputs;
};

template <int Rows, int Bits, bool Vnni>
HWY_NOINLINE void multiply(int64_t rows, const Factors& factors, float* out, Prefetcher& ahead) {
  if constexpr (Rows > 1) {
    if (rows < Rows) return multiply<Rows - 1, Bits, Vnni>(rows, factors, out, ahead);
  }
  std::array<Floats, Rows * kVectors> totals;
  unrolled<Rows * kVectors>([&](int i) MANTISSA_INLINE { totals[i] = zeros(); });
  const float *words = factors.words, *scales = factors.scales;
  const int64_t steps = factors.steps;
  int64_t left_in_block = factors.steps_per_block;
  Prefetcher cursor = ahead;
  for (const Step *step = factors.inputs, *end = step + steps; step < end; ++step) {
    std::array<Ints, Rows * kVectors> sums;
    unrolled<Rows * kVectors>(
        [&](int i) MANTISSA_INLINE { sums[i] = splat_bits(step[i / kVectors * steps].correction); });
    cursor.advance<Bits * kVectors * sizeof(Floats) / 2>();
    unrolled<kStep / 4>([&](int quad) MANTISSA_INLINE {
      std::array<Ints, kVectors> weights;
      unrolled<kVectors>([&](int v) MANTISSA_INLINE {
        const Ints word = as_ints(load(words + quad * Bits / 8 * kWidth + v * kLanes));
        weights[v] = Bits == 8
                         ? word ^ splat_bits(0x80808080U)
                         : ((quad % 2 == 0 ? word : hn::ShiftRight<4>(word)) ^ splat_bits(0x08080808U)) &
                               splat_bits(0x0F0F0F0FU);
      });
      unrolled<Rows * kVectors>([&](int i) MANTISSA_INLINE {
        sums[i] = add_quads<Vnni>(sums[i], weights[i % kVectors],
                                  splat_bits(step[i / kVectors * steps].quads[quad]));
      });
    });
    unrolled<Rows * kVectors>([&](int i) MANTISSA_INLINE {
      const Floats scale = load(scales + i % kVectors * kLanes) * splat(step[i / kVectors * steps].scale);
      totals[i] = hn::MulAdd(hn::ConvertTo(kFloats, sums[i]), scale, totals[i]);
    });
    words += Bits * kWidth;
    if (--left_in_block == 0)
      std::tie(left_in_block, scales) = std::pair(factors.steps_per_block, scales + kWidth);
  }
  ahead = cursor;
  unrolled<Rows * kVectors>([&](int i) MANTISSA_INLINE { store(totals[i], out + i * kLanes); });
}

bool is_plain_integer(const QuantizedTensor& matrix) {
  const QuantSpec& spec = matrix.spec;
  const bool has_one_kind_of_scale =
      spec.block_scale == BlockScale::fp32
          ? !matrix.tensor_scale.defined() && spec.block.rows == 1
          : spec.block_scale == BlockScale::none && matrix.tensor_scale.defined();
  return spec.element.kind == ElementFormat::Kind::integer && spec.element.fraction_bits == 0 &&
         spec.zero_point == ZeroPoint::none && has_one_kind_of_scale &&
         (matrix.block_scales.columns() == 1 || spec.block.columns % kStep == 0);
}

HWY_NOINLINE void multiply_panel(const Panel& panel, const QuantizedTensor& b, const Step* inputs,
                                 const float* bias, const Tensor& out) {
  const int bits = b.spec.element.bits;
  const int64_t steps = ceil_div(b.columns, kStep), rows = out.rows();
  const auto [words, scales, room, sums] = scratch(round_up(steps * bits, 4) * kWidth, Panel::scale_floats(b),
                                                   Panel::scale_floats(b), kMostRows * kWidth + kLanes);
  Prefetcher ahead = panel.next_panel();
  panel.read_words(0, steps * bits, words, ahead);
  panel.read_scales(b.block_scales, scales, room);
  auto kernel = multiply<kMostRows, 4, false>;
  if constexpr (HWY_TARGET == HWY_AVX3) {
    if (has_vnni()) kernel = bits == 8 ? multiply<kMostRows, 8, true> : multiply<kMostRows, 4, true>;
  }
  Factors factors{words, scales, steps, b.block_scales.columns() > 1 ? b.block().columns / kStep : steps,
                  inputs};
  const int64_t first = panel.first + panel.overlap;
  for (int64_t top = 0, patches = ceil_div(rows, kMostRows); top < rows; --patches) {
    const int64_t height = ceil_div(rows - top, patches);
    Prefetcher again = panel.next_panel();
    kernel(height, factors, sums, top == 0 ? ahead : again);
    for (int64_t row = 0; row < height; ++row, ++top, factors.inputs += steps) {
      const Values to = Values(out) + (top * b.rows + first);
      const float* from = sums + row * kWidth + panel.overlap;
      for_lanes(kWidth - panel.overlap, [&](int64_t i, auto count) MANTISSA_INLINE {
        to.store(i, bias != nullptr ? load(from + i) + load(bias + first + i) : load(from + i), count);
      });
    }
  }
}

}  // namespace

bool multiply_integers(const QuantizedTensor& a, const QuantizedTensor& b, const Tensor& out,
                       const Tensor& bias) {
  const int bits = b.spec.element.bits;
  if (!is_plain_integer(a) || a.spec.element.bits != 8 || !is_plain_integer(b) || !b.block_scales.defined() ||
      (bits != 4 && (bits != 8 || !has_vnni())) || b.rows < kWidth)
    return false;
  const int64_t steps = ceil_div(a.columns, kStep);
  const Tensor inputs = Tensor::empty({a.rows * steps, sizeof(Step)}, DType::u8);
  parallel_ranges(a.rows, 4 * rows_per_task(a.columns), [&](int64_t first, int64_t last) {
    for (int64_t row = first; row < last; ++row) prepare(a, row, bits, inputs.data<Step>() + row * steps);
  });
  parallel_for(Panel::count(b), [&](int64_t index) {
    multiply_panel(Panel(b, index), b, inputs.data<Step>(), bias.data<float>(), out);
  });
  return true;
}

#else

bool multiply_integers(const QuantizedTensor& /*a*/, const QuantizedTensor& /*b*/, const Tensor& /*out*/,
                       const Tensor& /*bias*/) {
  return false;
}

#endif

}  // namespace mantissa::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace mantissa::cpu {

HWY_EXPORT(multiply_integers);

bool multiply_bytes(const QuantizedTensor& a, const QuantizedTensor& b, const Tensor& out,
                    const Tensor& bias) {
  return HWY_DYNAMIC_DISPATCH(multiply_integers)(a, b, out, bias);
}

}  // namespace mantissa::cpu
#endif
