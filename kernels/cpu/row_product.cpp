#include "kernels/cpu/row_product.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/row_product.cpp"
#include <hwy/foreach_target.h>

#include "kernels/cpu/weight_panel-inl.h"

HWY_BEFORE_NAMESPACE();
namespace mantissa::cpu::HWY_NAMESPACE {
namespace {

// Four vectors of sums hide the latency of their additions, even for one row.
constexpr int64_t kWidth = 4 * kLanes;
constexpr int64_t kChunkWords = 64;
constexpr int kMostRows = HWY_TARGET == HWY_AVX3 ? 8 : 4;
using Panel = WeightPanel<kWidth>;

// A codec gives the value of the code at each `place` of a vector of words.
template <int PerWord>
struct WideCodec {
  static constexpr bool kHasScales = false, kHasZeroPoints = false;
  static constexpr int per_word() { return PerWord; }
  HWY_INLINE Floats operator()(Ints words, int place) const {
    if (PerWord == 1) return as_floats(words);
    return as_floats(place == 0 ? hn::ShiftLeft<16>(words) : words & splat_bits(0xFFFF0000U));
  }
};

// Needs sixteen lanes.
template <bool HasZeroPoints>
struct NibbleCodec {
  static constexpr bool kHasScales = true, kHasZeroPoints = HasZeroPoints;
  static constexpr int per_word() { return 8; }
  HWY_INLINE Floats operator()(Ints words, int place) const {
    return look_up(load(table), words >> splat_bits(4 * place));
  }

  const float* table;
};

template <class FromTopBits>
struct AnyCodec {
  static constexpr bool kHasScales = true, kHasZeroPoints = true;
  int per_word() const { return 32 / bits; }
  HWY_INLINE Floats operator()(Ints words, int place) const {
    return value_of(words << splat_bits(32 - (place + 1) * bits));
  }

  FromTopBits value_of;
  int bits;
};

// Some words of a panel, with the inputs that they meet.
struct Chunk {
  const float* words;
  int64_t first_word, count, words_per_block;
  const float *scales, *zero_points;
  const float* inputs;
  int64_t input_stride;
};

// Continues the sums of `Rows` inputs with `Vectors` of the panel's vectors, from `column` on.
template <int Rows, int Vectors, class Codec>
HWY_NOINLINE void add_products(const Codec codec, const Chunk& chunk, int64_t column, float* sums,
                               Prefetcher& ahead) {
  const auto place_of = [&](int i) MANTISSA_INLINE {
    return sums + i / Vectors * kWidth + column + i % Vectors * kLanes;
  };
  std::array<Floats, Rows * Vectors> totals;
  unrolled<Rows * Vectors>([&](int i) MANTISSA_INLINE { totals[i] = load(place_of(i)); });
  const float *words = chunk.words + column, *inputs = chunk.inputs;
  const int64_t stride = chunk.input_stride, last = chunk.first_word + chunk.count;
  const int per_word = codec.per_word();
  Prefetcher cursor = ahead;
  for (int64_t word = chunk.first_word, block = word / chunk.words_per_block; word < last; ++block) {
    const float *scales = chunk.scales + block * kWidth + column,
                *zero_points = chunk.zero_points + block * kWidth + column;
    for (const int64_t end = std::min((block + 1) * chunk.words_per_block, last); word < end;
         ++word, words += kWidth) {
      cursor.advance<Vectors * sizeof(Floats) / 2>();
#pragma GCC unroll 2
      for (int place = 0; place < per_word; ++place, ++inputs) {
        unrolled<Vectors>([&](int v) MANTISSA_INLINE {
          Floats weights = codec(as_ints(load(words + v * kLanes)), place);
          if constexpr (Codec::kHasZeroPoints) weights = weights - load(zero_points + v * kLanes);
          if constexpr (Codec::kHasScales) weights = weights * load(scales + v * kLanes);
          unrolled<Rows>([&](int row) MANTISSA_INLINE {
            totals[row * Vectors + v] =
                hn::MulAdd(splat(inputs[row * stride]), weights, totals[row * Vectors + v]);
          });
        });
      }
    }
  }
  ahead = cursor;
  unrolled<Rows * Vectors>([&](int i) MANTISSA_INLINE { store(totals[i], place_of(i)); });
}

// Takes up to `Rows` inputs, and computes unused sums if there is no kernel for exactly that many.
template <int Rows, class Codec>
void add_rows(int64_t rows, const Codec& codec, const Chunk& chunk, float* sums, Prefetcher& ahead) {
  if constexpr (constexpr int kFewer = Rows > 2 ? Rows - 2 : Rows - 1; kFewer > 0) {
    if (rows <= kFewer) return add_rows<kFewer>(rows, codec, chunk, sums, ahead);
  }
  constexpr int kVectors = 2 * Rows <= kMostRows ? 4 : 2;
  for (int64_t column = 0; column < kWidth; column += kVectors * kLanes)
    add_products<Rows, kVectors>(codec, chunk, column, sums, ahead);
}

class RowProduct {
 public:
  static bool suits(const QuantizedTensor& b) {
    const int bits =
        b.spec.element.packed() ? b.spec.element.bits : 8 * static_cast<int>(size_of(b.codes.dtype()));
    const int64_t together = b.block_scales.columns() > 1 ? b.block().columns : (bits > 8 ? b.columns : 32);
    return 32 % bits == 0 && together * bits % 32 == 0 && b.rows >= kWidth;
  }

  RowProduct(const QuantizedTensor& a, const QuantizedTensor& b, const Tensor& out, const Tensor& bias,
             int64_t slab)
      : b_(b),
        out_(out),
        bias_(bias.data<float>()),
        slab_(slab),
        // A stride of whole pages would put all rows in one set of the cache.
        inputs_(Tensor::zeros({round_up(a.rows, 2), round_up(a.columns, 32) + kLanes})) {
    for (const QuantizedTensor* matrix : {&a, &b})
      scale_ *= matrix->tensor_scale.defined() ? matrix->tensor_scale.item() : 1;
    RowDecoder(a, 0, a.columns, scratch(RowDecoder::room(a.columns))[0])
        .read(0, a.rows, [&](int64_t row, int64_t i, Floats values) MANTISSA_INLINE {
          store(first_lanes(values, a.columns - i), inputs_.data<float>() + row * inputs_.columns() + i);
        });
  }

  void run() const {
    const ElementFormat& element = b_.spec.element;
    if (b_.codes.dtype() == DType::fp32) return run_with(WideCodec<1>());
    if (b_.codes.dtype() == DType::bf16) return run_with(WideCodec<2>());
    if constexpr (kLanes == 16) {
      if (element.bits == 4) {
        std::array<float, 16> table{};
        for (uint32_t code = 0; code < table.size(); ++code) table[code] = decode(element, code);
        return b_.zero_points.defined() ? run_with(NibbleCodec<true>{table.data()})
                                        : run_with(NibbleCodec<false>{table.data()});
      }
    }
    with_decoder(element, [&](auto value_of) MANTISSA_INLINE {
      run_with(AnyCodec<decltype(value_of)>{value_of, element.bits});
    });
  }

 private:
  template <class Codec>
  void run_with(const Codec& codec) const {
    parallel_for(Panel::count(b_), [&](int64_t index) { multiply(Panel(b_, index), codec); });
  }

  template <class Codec>
  HWY_NOINLINE void multiply(const Panel& panel, const Codec& codec) const {
    const int64_t rows = out_.rows(), of_sums = inputs_.rows() * kWidth, of_scales = Panel::scale_floats(b_);
    const auto [words, sums, results, scales, zero_points, room] =
        scratch(kChunkWords * kWidth, of_sums, of_sums + kLanes, of_scales, of_scales, of_scales);
    if constexpr (Codec::kHasScales)
      b_.block_scales.defined() ? panel.read_scales(b_.block_scales, scales, room)
                                : std::fill(scales, scales + kWidth, 1.0F);
    if constexpr (Codec::kHasZeroPoints)
      b_.zero_points.defined() ? panel.read_scales(b_.zero_points, zero_points, room)
                               : std::fill(zero_points, zero_points + of_scales, 0.0F);

    const int64_t per_word = codec.per_word(), all = ceil_div(b_.columns, per_word);
    Chunk chunk{.words = words,
                .words_per_block = b_.block_scales.columns() > 1 ? b_.block().columns / per_word : all,
                .scales = scales,
                .zero_points = zero_points,
                .input_stride = inputs_.columns()};
    Prefetcher ahead = panel.next_panel();
    for (int64_t first = 0; first < all; first += slab_ / per_word) {
      const int64_t end = std::min(first + slab_ / per_word, all);
      std::fill_n(sums, of_sums, 0.0F);
      for (chunk.first_word = first; chunk.first_word < end; chunk.first_word += kChunkWords) {
        chunk.count = std::min(kChunkWords, end - chunk.first_word);
        panel.read_words(chunk.first_word, chunk.count, words, ahead);
        for (int64_t top = 0; top < rows; top += kMostRows) {
          chunk.inputs = inputs_.data<float>() + top * chunk.input_stride + chunk.first_word * per_word;
          Prefetcher again = panel.next_panel();
          add_rows<kMostRows>(rows - top, codec, chunk, sums + top * kWidth, top == 0 ? ahead : again);
        }
      }
      for (int64_t at = 0; at < rows * kWidth; at += kLanes) {
        const Floats bias =
            first == 0 && bias_ != nullptr ? load(bias_ + panel.first + at % kWidth) : zeros();
        const Floats sum = hn::MulAdd(load(sums + at), splat(scale_), bias);
        store(first == 0 ? sum : sum + load(results + at), results + at);
      }
    }
    for (int64_t row = 0; row < rows; ++row) {
      const Values to = Values(out_) + (row * b_.rows + panel.first + panel.overlap);
      const float* from = results + row * kWidth + panel.overlap;
      for_lanes(kWidth - panel.overlap,
                [&](int64_t i, auto count) MANTISSA_INLINE { to.store(i, load(from + i), count); });
    }
  }

  const QuantizedTensor& b_;
  const Tensor& out_;
  const float* bias_;
  int64_t slab_;
  Tensor inputs_;
  float scale_ = 1;
};

}  // namespace

bool multiply_few_rows(const QuantizedTensor& a, const QuantizedTensor& b, const Tensor& out,
                       const Tensor& bias, int64_t slab) {
  if (!RowProduct::suits(b)) return false;
  RowProduct(a, b, out, bias, slab).run();
  return true;
}

}  // namespace mantissa::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace mantissa::cpu {

HWY_EXPORT(multiply_few_rows);

bool multiply_rows(const QuantizedTensor& a, const QuantizedTensor& b, const Tensor& out, const Tensor& bias,
                   int64_t slab) {
  return HWY_DYNAMIC_DISPATCH(multiply_few_rows)(a, b, out, bias, slab);
}

}  // namespace mantissa::cpu
#endif
