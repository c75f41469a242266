#include "kernels/quantize.h"

#include <atomic>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/quantize.cpp"
#include <hwy/foreach_target.h>

#include "kernels/cpu/tile_quantizer-inl.h"

HWY_BEFORE_NAMESPACE();
namespace mantissa::cpu::HWY_NAMESPACE {
namespace {

using kernels::QuantizeOptions;

// The largest amax that any thread has found, as FP32 bits.
class SharedAmax {
 public:
  void raise_to(int32_t found) {
    for (int32_t known = bits_; known < found && !bits_.compare_exchange_weak(known, found);) {
    }
  }
  int32_t bits() const { return bits_; }

 private:
  std::atomic<int32_t> bits_ = 0;
};

// Rounds to a format of more than 8 bits, which has no scales.
void round_wide(const Tensor& x, const QuantizeOptions& options, const QuantizedTensor& out,
                SharedAmax& amax) {
  const int64_t size = size_of(out.codes.dtype());
  parallel_ranges(x.elements(), kTaskElements, [&, size](int64_t first, int64_t last) {
    const uint16_t* noise =
        options.rounding == Rounding::stochastic
            ? draw_noise(options.noise, first, last - first, scratch(noise_room(last - first))[0])
            : nullptr;
    const Values source = Values(x) + first;
    std::byte* codes = out.codes.data() + first * size;
    const auto round_all = [&](const auto encode) MANTISSA_INLINE {
      Ints largest = hn::Zero(kInts);
      for_lanes(last - first, [&](int64_t i, auto count) MANTISSA_INLINE {
        const Floats v = source.load(i, count);
        largest = hn::Max(largest, magnitude_of(v));
        if (size == 4) return store_lanes(kInts, encode(v, i), codes + 4 * i, count);
        store_lanes(kHalves, hn::DemoteTo(kHalves, encode(v, i)), codes + 2 * i, count);
      });
      amax.raise_to(max_of(largest));
    };
    const ElementFormat& element = out.spec.element;
    element.exponent_bits == 8 ? with_rounding(NarrowedEncoder(element), noise, round_all)
                               : with_rounding(MinifloatEncoder(element), noise, round_all);
  });
}

// Rotating twice, in the cache, is faster than storing the rotated tensor.
float amax_after(const TileRotation& rotation, const Tensor& x) {
  SharedAmax amax;
  StagedTile::for_each(x, {}, rotation, [&](StagedTile tile) {
    tile.load_from(x, rotation, scratch(tile.elements())[0]);
    amax.raise_to(tile.amax());
  });
  return float_of(amax.bits());
}

void pack(const Tensor& x, const Tensor& known_amax, const QuantizeOptions& options,
          const QuantizedTensor& out, SharedAmax& amax) {
  const TileRotation rotation(options.rotation, options.rotation_axis);
  TensorScaling scaling{1, 1};
  if (out.tensor_scale.defined()) {
    const float target = tensor_target(out.spec);
    scaling.multiplier =
        options.multiplier.defined()
            ? options.multiplier.item()
            : tensor_multiplier(known_amax.defined() ? known_amax.item() : amax_after(rotation, x), target);
    *out.tensor_scale.data<float>() = scaling.scale = tensor_scale_of(scaling.multiplier, target);
  }
  StagedTile::for_each(x, TileQuantizer::block_of(out), rotation, [&](const StagedTile& tile) {
    amax.raise_to(TileQuantizer(tile, options, scaling, out).quantize(x, rotation));
  });
}

class Quantize final : public kernels::QuantizeKernels {
 public:
  bool rotates() const override { return true; }

  void quantize(const Tensor& x, const Tensor& amax, const QuantizeOptions& options,
                const QuantizedTensor& out) const override {
    SharedAmax largest;
    out.spec.element.packed() ? pack(x, amax, options, out, largest) : round_wide(x, options, out, largest);
    if (options.non_finite.defined() && !is_finite(float_of(largest.bits())))
      *options.non_finite.data<int32_t>() = 1;
    if (auto* observed = options.observed_amax.data<int32_t>())
      *observed = std::max(*observed, largest.bits());
  }

  void dequantize(const QuantizedTensor& matrix, const Tensor& out) const override {
    const float scale = matrix.tensor_scale.defined() ? *matrix.tensor_scale.data<float>() : 1;
    const int64_t columns = matrix.columns;
    parallel_ranges(matrix.rows, rows_per_task(columns), [&, scale, columns](int64_t first, int64_t last) {
      const Values results = Values(out) + first * columns;
      RowDecoder decoder(matrix, 0, columns, scratch(RowDecoder::room(columns))[0]);
      // The usual case gets a loop with no tests in it.
      if (float* floats = results.fp32(); floats != nullptr && columns % kLanes == 0) {
        return decoder.read(first, last - first, [=](int64_t row, int64_t i, Floats v) MANTISSA_INLINE {
          store(v * splat(scale), floats + row * columns + i);
        });
      }
      decoder.read(first, last - first, [&](int64_t row, int64_t i, Floats v) MANTISSA_INLINE {
        results.store(row * columns + i, v * splat(scale), std::min(kLanes, columns - i));
      });
    });
  }

  void commit_scales(const kernels::DelayedScales& scales, int64_t position, const Tensor& loss_scales,
                     const Tensor& held) const override {
    if (held.defined() && *held.data<int32_t>() != 0) return;
    const int64_t length = scales.history.columns();
    for (int64_t tensor = 0; tensor < scales.history.rows(); ++tensor) {
      const bool is_gradient = scales.is_gradient.data<int32_t>()[tensor] != 0;
      const float ended_scale = is_gradient ? loss_scales.data<float>()[0] : 1;
      const float next_scale = is_gradient ? loss_scales.data<float>()[1] : 1;
      const float observed =
          float_of(std::exchange(scales.observed.data<int32_t>()[tensor], 0)) / ended_scale;
      float* history = scales.history.data<float>() + tensor * length;
      history[position] = is_finite(observed) ? observed : 0;
      Floats largest = zeros();
      for_lanes(length, [&](int64_t i, auto count)
                            MANTISSA_INLINE { largest = hn::Max(largest, Values(history).load(i, count)); });
      if (const float amax = max_of(largest) * next_scale; amax > 0 && is_finite(amax)) {
        scales.multipliers.data<float>()[tensor] =
            tensor_multiplier(amax, scales.targets.data<float>()[tensor]);
      }
    }
  }
};

}  // namespace

MANTISSA_IMPLEMENT(QuantizeKernels, Quantize)

}  // namespace mantissa::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
MANTISSA_DISPATCH(QuantizeKernels)
#endif
