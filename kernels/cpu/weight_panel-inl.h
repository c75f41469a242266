// The products of generation give each output its own lane, so that its terms are summed one after the other,
// whatever the number of rows. They transpose a few rows of the weight at a time into the L1 cache, while its
// codes are still packed in 32-bit words.

#if defined(MANTISSA_WEIGHT_PANEL_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef MANTISSA_WEIGHT_PANEL_INL_H
#undef MANTISSA_WEIGHT_PANEL_INL_H
#else
#define MANTISSA_WEIGHT_PANEL_INL_H
#endif

#include "kernels/cpu/decode-inl.h"
#include "kernels/cpu/multiply-inl.h"

HWY_BEFORE_NAMESPACE();
namespace mantissa::cpu::HWY_NAMESPACE {

template <int Count, class Each>
HWY_INLINE void unrolled(const Each& each) {
#pragma GCC unroll 24
  for (int i = 0; i < Count; ++i) each(i);
}

// Fetches the next panel's bytes in memory order, a little at a time, while this panel is multiplied.
class Prefetcher {
 public:
  explicit Prefetcher(const std::byte* first) : next_(first) {}

  template <int64_t Bytes>
  HWY_INLINE void advance() {
    constexpr int64_t kLine = 64;
    unrolled<ceil_div(Bytes, kLine)>([&](int i)
                                         MANTISSA_INLINE { __builtin_prefetch(next_ + i * kLine, 0, 2); });
    next_ += Bytes;
  }

 private:
  const std::byte* next_;
};

// `Width` consecutive rows of a weight, which has at least as many. The last panel overlaps the one before
// it.
template <int64_t Width>
class WeightPanel {
 public:
  WeightPanel(const QuantizedTensor& weight, int64_t index)
      : first(std::min(index * Width, weight.rows - Width)),
        overlap(index * Width - first),
        weight_(weight),
        stride_(weight.codes.columns() * size_of(weight.codes.dtype()) / 4) {}

  static int64_t count(const QuantizedTensor& weight) { return ceil_div(weight.rows, Width); }
  // The floats that `read_scales` may write, and that it needs as `room`.
  static int64_t scale_floats(const QuantizedTensor& weight) {
    return round_up(weight.block_scales.columns(), 4) * Width + kLanes;
  }

  Prefetcher next_panel() const { return Prefetcher(weight_.codes.data() + (first + Width) * stride_ * 4); }

  // Writes [words, Width], with the words rounded up to a multiple of 4.
  HWY_INLINE void read_words(int64_t first_word, int64_t words, float* out, Prefetcher& ahead) const {
    const float* rows = weight_.codes.data<float>() + first * stride_ + first_word;
    for (int64_t row = 0; row < Width; row += kLanes) {
      for (int64_t word = 0; word < words; word += 4) {
        transpose_rows(rows + row * stride_ + word, stride_, 4, out + word * Width + row, Width);
        ahead.advance<2 * sizeof(Floats)>();
      }
    }
  }

  // Writes [blocks, Width] from the block scales or the zero points.
  HWY_NOINLINE void read_scales(const Tensor& per_block, float* out, float* room) const {
    const int64_t blocks = per_block.columns(), height = weight_.block().rows, all = Width * blocks;
    const BlockScale format = weight_.spec.block_scale;
    const float* rows = room;
    if (height > 1) {
      for (int64_t at = 0; at < all; ++at)
        room[at] =
            read_block_scale(format, per_block.data(), (first + at / blocks) / height * blocks + at % blocks);
    } else if (format == BlockScale::fp32) {
      rows = per_block.data<float>() + first * blocks;
    } else {
      for (int64_t at = 0; at < all; at += kLanes)
        store(decode_scales(format, per_block.data<uint8_t>() + first * blocks + at), room + at);
    }
    for (int64_t row = 0; row < Width; row += kLanes)
      transpose_rows(rows + row * blocks, blocks, blocks, out + row, Width);
    const int64_t bytes = all * size_of(per_block.dtype());
    for (int64_t at = 0; height == 1 && at < bytes; at += 64)
      __builtin_prefetch(per_block.data() + first * bytes / Width + bytes + at, 0, 2);
  }

  const int64_t first;
  const int64_t overlap;  // how many of the first rows belong to the panel before

 private:
  const QuantizedTensor& weight_;
  int64_t stride_;
};

}  // namespace mantissa::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
