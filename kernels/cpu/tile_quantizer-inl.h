// Quantises one staged tile to a packed format: it chooses the block scales, and then encodes.

#if defined(MANTISSA_TILE_QUANTIZER_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef MANTISSA_TILE_QUANTIZER_INL_H
#undef MANTISSA_TILE_QUANTIZER_INL_H
#else
#define MANTISSA_TILE_QUANTIZER_INL_H
#endif

#include "kernels/cpu/fitted_scales-inl.h"
#include "kernels/cpu/noise-inl.h"
#include "kernels/cpu/staged_tile-inl.h"
#include "kernels/quantize.h"

HWY_BEFORE_NAMESPACE();
namespace mantissa::cpu::HWY_NAMESPACE {

class TileQuantizer {
 public:
  // A fitted scale always reads a whole block, even where the matrix is smaller.
  static BlockShape block_of(const QuantizedTensor& out) {
    return is_fitted(out.spec.scale_rule) ? out.spec.block : out.block();
  }

  TileQuantizer(const StagedTile& tile, const kernels::QuantizeOptions& options, TensorScaling scaling,
                const QuantizedTensor& out)
      : tile_(tile),
        options_(options),
        scaling_(scaling),
        out_(out),
        block_(block_of(out)),
        blocks_across_(ceil_div(tile.stride, block_.columns)),
        blocks_down_(ceil_div(tile.rows, block_.rows)) {}

  // Returns the amax of the rotated tile, as FP32 bits.
  int32_t quantize(const Tensor& x, const TileRotation& rotation) {
    const int64_t elements = tile_.elements(), slack = kFittedBlock * kLanes;
    const auto memory =
        scratch(elements + slack, elements + slack, elements / 4 + slack, noise_room(elements) + slack,
                std::max(noise_room(elements), PerColumn::room(tile_.stride)));
    tile_.load_from(x, rotation, memory[0]);
    multipliers_ = memory[1];
    bytes_ = reinterpret_cast<uint8_t*>(memory[2]);
    noise_ = reinterpret_cast<uint16_t*>(memory[3]);
    spare_ = memory[4];
    const int32_t amax = tile_.amax();
    if (out_.block_scales.defined()) choose_scales();
    const bool is_stochastic = options_.rounding == Rounding::stochastic;
    if (is_stochastic)
      draw(options_.noise, {tile_.first_row * out_.columns + tile_.first_column, out_.columns, tile_.rows,
                            tile_.columns, tile_.stride});
    with_encoder(out_.spec.element, is_stochastic ? noise_ : nullptr,
                 [&](const auto& encode) MANTISSA_INLINE { encode_rows(encode); });
    store_codes();
    return amax;
  }

 private:
  // Rows of `count` items, which start at `first` and lie `apart` in the matrix, and `stride` apart in the
  // tile.
  struct Rows {
    int64_t first, apart, rows, count, stride;

    // Calls `visit(place in the matrix, place in the tile, items)` for each run that both hold in one piece.
    template <class Visit>
    HWY_INLINE void for_each_run(const Visit& visit) const {
      if (apart == count && stride == count) return visit(first, 0, rows * count);
      for (int64_t row = 0; row < rows; ++row) visit(first + row * apart, row * stride, count);
    }
  };

  Rows scale_rows() const {
    const int64_t apart = out_.block_scales.columns();
    return {tile_.first_row / block_.rows * apart + tile_.first_column / block_.columns, apart, blocks_down_,
            ceil_div(tile_.columns, block_.columns), blocks_across_};
  }

  template <class T>
  static void copy_out(const T* from, const Rows& rows, const Tensor& to) {
    rows.for_each_run([&](int64_t place, int64_t own, int64_t count)
                          MANTISSA_INLINE { std::copy_n(from + own, count, to.data<T>() + place); });
  }

  HWY_NOINLINE void draw(const Noise& noise, const Rows& rows) const {
    rows.for_each_run([&](int64_t place, int64_t own, int64_t count) MANTISSA_INLINE {
      std::copy_n(draw_noise(noise, place, count, spare_), count, noise_ + own);
    });
  }

  // Stores each block's scale, and leaves its multiplier in `multipliers_`.
  HWY_NOINLINE void choose_scales() const {
    const QuantSpec& spec = out_.spec;
    const int64_t blocks = blocks_down_ * blocks_across_;
    const float element_max = full_scale(spec.element);
    float* HWY_RESTRICT values = multipliers_;
    uint8_t* HWY_RESTRICT codes = bytes_;
    is_fitted(spec.scale_rule) ? fit_scales() : find_maxima();
    if (spec.block_scale == BlockScale::fp32) {
      for (int64_t i = 0; i < blocks; ++i) values[i] = fp32_block_scale(values[i] * spec.reach, spec.element);
      copy_out(values, scale_rows(), out_.block_scales);
      for (int64_t i = 0; i < blocks; ++i) values[i] = 1 / values[i];
      return;
    }
    if (spec.block_scale == BlockScale::e8m0) {
      const ScaleRule rule = spec.scale_rule;
      for (int64_t i = 0; i < blocks; ++i) {
        const uint32_t code = e8m0_code(values[i], element_max, rule);
        codes[i] = code;
        values[i] = e8m0_multiplier(code);
      }
    } else if (!is_fitted(spec.scale_rule)) {
      const E4M3Scales scales(scaling_);
      for (int64_t i = 0; i < blocks; i += kLanes) {
        const Ints chosen = scales.codes_for(load(values + i), element_max);
        store_bytes(chosen, codes + i);
        store(scales.multipliers(chosen), values + i);
      }
    }
    copy_out(codes, scale_rows(), out_.block_scales);
  }

  // Writes each block's amax to `multipliers_`: first down the columns, and then along the rows.
  void find_maxima() const {
    const int64_t stride = tile_.stride, width = block_.columns;
    const float* rows = tile_.values;
    float* maxima = multipliers_;
    if (block_.rows > 1 || width == 1) {
      for (int64_t top = 0; top < tile_.rows; top += block_.rows, maxima += stride) {
        const int64_t end = std::min(top + block_.rows, tile_.rows) * stride;
        for (int64_t i = 0; i < stride; i += 2 * kLanes) {
          Ints left = hn::Zero(kInts), right = left;
          for (int64_t at = top * stride + i; at < end; at += stride) {
            left = hn::Max(left, magnitude_of(load(rows + at)));
            right = hn::Max(right, magnitude_of(load(rows + at + kLanes)));
          }
          store(as_floats(left), maxima + i);
          store(as_floats(right), maxima + i + kLanes);
        }
      }
      rows = maxima = multipliers_;
    }
    if (stride % width != 0 || !std::has_single_bit<uint64_t>(width)) return find_ragged_maxima(rows);
    // Each pass keeps the larger of every two neighbours.
    for (int64_t count = blocks_down_ * stride; count > blocks_down_ * blocks_across_;
         count /= 2, rows = maxima) {
      for (int64_t i = 0; i < count; i += 2 * kLanes) {
        const Ints low = magnitude_of(load(rows + i)), high = magnitude_of(load(rows + i + kLanes));
        store(as_floats(hn::Max(hn::ConcatEven(kInts, high, low), hn::ConcatOdd(kInts, high, low))),
              maxima + i / 2);
      }
    }
  }

  void find_ragged_maxima(const float* rows) const {
    float* maxima = multipliers_;
    for (int64_t row = 0; row < blocks_down_; ++row, rows += tile_.stride) {
      for (int64_t start = 0; start < tile_.stride; start += block_.columns) {
        Ints largest = hn::Zero(kInts);
        for_lanes(std::min(block_.columns, tile_.stride - start), [&](int64_t i, auto count) MANTISSA_INLINE {
          largest = hn::Max(largest, magnitude_of(first_lanes(load(rows + start + i), count)));
        });
        *maxima++ = float_of(max_of(largest));
      }
    }
  }

  void fit_scales() const {
    const ScaleRule rule = out_.spec.scale_rule;
    if (rule == ScaleRule::ms_eden)
      draw({options_.noise.stream, options_.noise.first / kFittedBlock}, scale_rows());
    const E4M3Scales scales(scaling_);
    const auto fit = [&](const Blocks& blocks, int64_t first) MANTISSA_INLINE {
      const auto [codes, multipliers] = scales.fit(blocks, rule, noise_ + first);
      store_bytes(codes, bytes_ + first);
      store(multipliers, multipliers_ + first);
    };
    if (block_.rows == 1) {
      for (int64_t i = 0; i < tile_.elements(); i += kFittedBlock * kLanes)
        fit(consecutive_blocks(tile_.values + i), i / kFittedBlock);
      return;
    }
    for (int64_t top = 0; top < tile_.rows; top += kFittedBlock) {
      for (int64_t i = 0; i < tile_.stride; i += kLanes) {
        Blocks blocks;
        for (int64_t row = top; row < top + kFittedBlock; ++row)
          blocks[row - top] =
              row < tile_.rows ? hn::Abs(load(tile_.values + row * tile_.stride + i)) : zeros();
        fit(blocks, top / kFittedBlock * tile_.stride + i);
      }
    }
  }

  // Writes a byte to `bytes_` for each value.
  template <class Encode>
  HWY_NOINLINE void encode_rows(const Encode encode) const {
    const bool has_blocks = out_.block_scales.defined();
    const int64_t columns = tile_.columns, stride = tile_.stride, rows = tile_.rows;
    const int64_t height = has_blocks ? block_.rows : rows, across = blocks_across_;
    PerColumn multipliers(has_blocks ? block_.columns : std::bit_ceil<uint64_t>(stride), 0, columns, spare_);
    const float* of_blocks = has_blocks ? multipliers_ : &scaling_.multiplier;
    const float* values = tile_.values;
    uint8_t* codes = bytes_;
    for (int64_t top = 0; top < rows; top += height, of_blocks += has_blocks ? across : 0) {
      multipliers.set(of_blocks);
      for (int64_t first = top * stride, end = std::min(top + height, rows) * stride; first < end;
           first += stride) {
        for (int64_t i = 0; i < columns; i += kLanes)
          store_bytes(encode(load(values + first + i) * multipliers.at(i), first + i), codes + first + i);
        if (stride > columns) std::memset(codes + first + columns, 0, stride - columns);
      }
    }
  }

  void store_codes() const {
    const int bits = out_.spec.element.bits;
    if (bits < 8) pack_codes(bytes_, tile_.elements(), bits);
    const int64_t apart = out_.codes.columns(), count = tile_.stride * bits / 8;
    copy_out(bytes_,
             {tile_.first_row * apart + tile_.first_column * bits / 8, apart, tile_.rows, count, count},
             out_.codes);
  }

  StagedTile tile_;
  const kernels::QuantizeOptions& options_;
  TensorScaling scaling_;
  const QuantizedTensor& out_;
  BlockShape block_;
  int64_t blocks_across_, blocks_down_;
  float* multipliers_ = nullptr;
  uint8_t* bytes_ = nullptr;  // first the scales' codes, and then the elements'
  uint16_t* noise_ = nullptr;
  float* spare_ = nullptr;
};

}  // namespace mantissa::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
