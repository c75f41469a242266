#include "kernels/cuda/patch_casts.h"

#include <bit>

#include "kernels/cuda/fixed_encoder.h"
#include "kernels/cuda/patch.h"

namespace mantissa::cuda {
namespace {

// Where a pack's multiplier comes from.
enum class Scaling : uint8_t {
  tensor,
  table,  // made by an earlier pass, for blocks that are larger than one warp's patches
  mx,
  nvfp4,
  nvfp4_tiles
};

// The right shifts that turn an element's row and column into its block's row and column.
struct BlockShifts {
  int rows, columns;
};

std::optional<BlockShifts> shifts_of(const PackedMatrix& matrix) {
  const auto shift = [](int64_t block, int64_t axis) {
    if (block >= axis) return 31;
    return std::has_single_bit(static_cast<uint64_t>(block)) ? std::countr_zero(static_cast<uint64_t>(block))
                                                             : -1;
  };
  const BlockShifts shifts{shift(matrix.block.rows, matrix.rows),
                           shift(matrix.block.columns, matrix.columns)};
  return shifts.rows >= 0 && shifts.columns >= 3 ? std::optional(shifts) : std::nullopt;
}

std::optional<Scaling> scaling_of(const Target& target) {
  const QuantSpec& spec = target.matrix.spec;
  if (target.block_multipliers != nullptr)
    return shifts_of(target.matrix) ? std::optional(Scaling::table) : std::nullopt;
  if (is_fitted(spec.scale_rule)) return {};
  if (spec.block_scale == BlockScale::none) return Scaling::tensor;
  if (spec.block_scale == BlockScale::e8m0 && spec.block == BlockShape{1, 32}) return Scaling::mx;
  if (spec.block_scale == BlockScale::e4m3 && spec.block == BlockShape{1, 16}) return Scaling::nvfp4;
  if (spec.block_scale == BlockScale::e4m3 && spec.block == BlockShape{16, 16}) return Scaling::nvfp4_tiles;
  return {};
}

// Returns the largest `amax` in a group of `Lanes` lanes that are `Apart` lanes apart.
template <int Lanes, int Apart>
__device__ __forceinline__ float among(float amax) {
  unrolled<Lanes / 2>([&](int level) { amax = max_or_nan(amax, from_lane_xor(amax, Apart << level)); });
  return amax;
}

// Computes `e4m3_scale_code` and `e4m3_multiplier` with the hardware's FP8 conversions.
struct Nvfp4Scales {
  __device__ explicit Nvfp4Scales(const Target& target)
      : tensor(target.tensor_scaling()), to_scale(tensor.multiplier / target.element_max) {}

  __device__ uint8_t code(float amax) const {
    return __nv_cvt_float_to_fp8(is_finite(amax) ? amax * to_scale : kE4M3Max, __NV_SATFINITE, __NV_E4M3);
  }
  __device__ float multiplier(uint8_t code) const {
    return smaller(1.0F / (__half2float(__nv_cvt_fp8_to_halfraw(code, __NV_E4M3)) * tensor.scale),
                   kLargestFloat);
  }

  TensorScaling tensor;
  float to_scale;
};

template <Element E, Scaling By, Rounding How = Rounding::nearest_even>
struct Codes {
  static_assert(How == Rounding::nearest_even || E == Element::e2m1);

  static bool suits(const Target& target) {
    if (target.matrix.codes == nullptr) return true;
    const bool whole_draws = How == Rounding::nearest_even || target.encoder.noise().first % kPack == 0;
    return target.matrix.spec.element == format_of(E) && scaling_of(target) == By &&
           target.encoder.rounding() == How && whole_draws;
  }

  template <class Values>
  __device__ __forceinline__ void write(const Values& patch, uint32_t row, uint32_t column) const {
    const Pack of_rows = pack_of([&](int r) { return amax_of(patch.row(r)); });
    const float largest = amax_of(of_rows);
    if (plain.matrix.codes != nullptr) write_lines<false>(patch, of_rows, largest, row, column);
    if (turned.matrix.codes != nullptr)
      write_lines<true>(patch, pack_of([&](int c) { return amax_of(patch.column(c)); }), largest, row,
                        column);
    const uint32_t of_warp = __reduce_max_sync(kAllLanes, bits_of(largest));
    if (lane() != 0) return;
    plain.finish(of_warp);
    turned.finish(of_warp);
  }

  Target plain, turned;
  std::array<BlockShifts, 2> shifts{shifts_of(plain.matrix).value_or(BlockShifts()),
                                    shifts_of(turned.matrix).value_or(BlockShifts())};

 private:
  // A line is a row of the target. It is a row of the patch, or a column of the patch if `Turned`.
  template <bool Turned, class Values>
  __device__ __forceinline__ void write_lines(const Values& patch, const Pack& maxima, float largest,
                                              uint32_t row, uint32_t column) const {
    const Target& target = Turned ? turned : plain;
    const uint32_t line = Turned ? column : row;
    const uint32_t along = Turned ? row : column;
    const Pack multipliers = scale_lines<Turned>(maxima, largest, line, along);
    // An element's draw depends on its index in the source, so each row of the patch uses one Philox block.
    std::array<PhiloxWords, kPack> draws{};
    if constexpr (How == Rounding::stochastic) {
      const Noise& noise = target.encoder.noise();
      const auto columns = static_cast<uint32_t>(Turned ? target.matrix.rows : target.matrix.columns);
      const uint64_t first = (noise.first + uint64_t{row} * columns + column) / kPack;
      const RandomStream stream = noise.current();
      unrolled([&](int r) { draws[r] = stream.block(first + uint64_t{columns / kPack} * r); });
    }
    constexpr int kBits = format_of(E).bits;
    uint8_t* to = target.matrix.codes + line * target.matrix.row_bytes + along / kPack * kBits;
    unrolled([&](int l) {
      const Pack values = Turned ? patch.column(l) : patch.row(l);
      const Pack scaled = pack_of([&](int i) { return __fmul_rn(values[i], multipliers[l]); });
      const auto draw = [&](int i) { return RandomStream::noise_in(draws[Turned ? i : l], Turned ? l : i); };
      store_codes(
          to + l * target.matrix.row_bytes, kBits,
          How == Rounding::stochastic ? stochastic_fp4_codes(scaled, draw) : nearest_codes<E>(scaled));
    });
  }

  // Returns each line's multiplier, and stores the scales of the blocks that start here.
  template <bool Turned>
  __device__ __forceinline__ Pack scale_lines(const Pack& maxima, float largest, uint32_t line,
                                              uint32_t along) const {
    constexpr int kApart = Turned ? kLanesAcross : 1;
    const Target& target = Turned ? turned : plain;
    const int64_t per_line = target.matrix.blocks_per_row;
    if constexpr (By == Scaling::tensor) {
      const float multiplier = target.tensor_multiplier();
      return pack_of([&](int) { return multiplier; });
    } else if constexpr (By == Scaling::table) {
      const BlockShifts shift = shifts[Turned ? 1 : 0];
      const float* multipliers = target.block_multipliers + (along >> shift.columns);
      return pack_of([&](int l) { return multipliers[((line + l) >> shift.rows) * per_line]; });
    } else if constexpr (By == Scaling::mx) {
      uint8_t* scales = target.matrix.block_scales + line * per_line + along / 32;
      return pack_of([&](int l) {
        const uint32_t code =
            e8m0_code(among<4, kApart>(maxima[l]), target.element_max, target.matrix.spec.scale_rule);
        if (along % 32 == 0) scales[l * per_line] = code;
        return e8m0_multiplier(code);
      });
    } else if constexpr (By == Scaling::nvfp4) {
      const Nvfp4Scales rule(target);
      // Two lanes share each NVFP4 block, and each computes the scales for half of the lines.
      constexpr int kHalf = kPack / 2;
      const bool second = along % 16 != 0;
      uint8_t* scales = target.matrix.block_scales + (line + (second ? kHalf : 0)) * per_line + along / 16;
      Pack multipliers;
      unrolled<kHalf>([&](int l) {
        const float given = from_lane_xor(second ? maxima[l] : maxima[kHalf + l], kApart);
        const uint8_t code = rule.code(max_or_nan(second ? maxima[kHalf + l] : maxima[l], given));
        scales[l * per_line] = code;
        const float own = rule.multiplier(code);
        const float other = from_lane_xor(own, kApart);
        multipliers[l] = second ? other : own;
        multipliers[kHalf + l] = second ? own : other;
      });
      return multipliers;
    } else {
      const Nvfp4Scales rule(target);
      const uint8_t code = rule.code(among<2, kLanesAcross>(among<2, 1>(largest)));
      if ((line | along) % 16 == 0) target.matrix.block_scales[line / 16 * per_line + along / 16] = code;
      const float multiplier = rule.multiplier(code);
      return pack_of([&](int) { return multiplier; });
    }
  }
};

struct Cast {
  // Launches the kernel and returns true if `Sink` suits both targets and the source is one of `From`.
  template <class Sink, Origination... From>
  bool as() const {
    return Sink::suits(plain) && Sink::suits(turned) &&
           ((from == From && (launch_patches<From>(x, Sink{plain, turned}, column_sums), true)) || ...);
  }

  const kernels::Activated& x;
  Origination from;
  const Target& plain;
  const Target& turned;
  const Tensor& column_sums;
};

}  // namespace

// Each pair of a sink and a source is one more kernel to compile, so only the pairs that the presets use are
// listed. An FP32 source is the output of a Hadamard rotation.
bool cast_patches(const kernels::Activated& x, const Target& plain, const Target& turned,
                  const Tensor& column_sums) {
  using enum Element;
  using enum Origination;
  using enum Scaling;
  constexpr Rounding kStochastic = Rounding::stochastic;
  const auto from = origination_of(x);
  if (!from) return false;
  const Cast cast{x, *from, plain, turned, column_sums};
  return cast.as<Codes<e4m3, tensor>, bf16, gelu, swiglu>() ||
         cast.as<Codes<e5m2, tensor>, bf16, gelu_backward, swiglu_backward>() ||
         cast.as<Codes<e4m3, table>, bf16>() ||
         cast.as<Codes<e4m3, mx>, bf16, gelu, swiglu, gelu_backward, swiglu_backward>() ||
         cast.as<Codes<e3m2, mx>, bf16>() || cast.as<Codes<e2m3, mx>, bf16>() ||
         cast.as<Codes<e2m1, mx>, bf16, fp32>() || cast.as<Codes<e2m1, mx, kStochastic>, fp32>() ||
         cast.as<Codes<e2m1, nvfp4>, bf16, fp32>() ||
         cast.as<Codes<e2m1, nvfp4, kStochastic>, bf16, fp32>() || cast.as<Codes<e2m1, nvfp4_tiles>, bf16>();
}

}  // namespace mantissa::cuda
