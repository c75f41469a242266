// The outputs of a quantising cast: codes, scales, the non-finite flag and the observed amax.
#pragma once

#include "core/fitted_scales.h"
#include "kernels/cuda/combine.h"
#include "kernels/cuda/encoder.h"
#include "kernels/cuda/packed_matrix.h"

namespace mantissa::cuda {

// Reports an amax, given as FP32 bits, to the optional non-finite flag and observed amax.
struct Signals {
  explicit Signals(const kernels::QuantizeOptions& options)
      : non_finite(options.non_finite.data<int32_t>()), observed(options.observed_amax.data<uint32_t>()) {}

  __device__ void give(uint32_t amax) const {
    if (non_finite != nullptr && amax >= kInfinityBits) *non_finite = 1;
    if (observed != nullptr) raise_to(observed, amax);
  }

  int32_t* non_finite;
  uint32_t* observed;
};

// One quantised output of a cast, with the encoder and the scaling that produce it.
struct Target {
  Target(const QuantizedTensor& out, const Tensor& own_amax, const kernels::QuantizeOptions& options)
      : matrix(out),
        encoder(out.defined() ? Encoder(out.spec.element, options) : Encoder()),
        signals(options),
        amax(own_amax.data<float>()),
        given_multiplier(options.multiplier.data<float>()),
        element_max(full_scale(out.spec.element)),
        reach(tensor_target(out.spec)) {}

  __device__ float tensor_multiplier() const {
    if (matrix.tensor_scale == nullptr) return 1;
    return given_multiplier != nullptr ? *given_multiplier : mantissa::tensor_multiplier(*amax, reach);
  }

  __device__ TensorScaling tensor_scaling() const {
    if (matrix.tensor_scale == nullptr) return {1, 1};
    const float multiplier = tensor_multiplier();
    return {multiplier, tensor_scale_of(multiplier, reach)};
  }

  // Returns the block's multiplier, and stores its scale unless `block` is negative.
  __device__ float scale_block(float block_amax, TensorScaling tensor, int64_t block) const {
    if (matrix.spec.block_scale == BlockScale::fp32) {
      const float scale = fp32_block_scale(block_amax * matrix.spec.reach, matrix.spec.element);
      if (block >= 0) reinterpret_cast<float*>(matrix.block_scales)[block] = scale;
      return 1 / scale;
    }
    const bool e8m0 = matrix.spec.block_scale == BlockScale::e8m0;
    const uint32_t code = e8m0 ? e8m0_code(block_amax, element_max, matrix.spec.scale_rule)
                               : e4m3_scale_code(block_amax, element_max, tensor.multiplier);
    if (block >= 0) matrix.block_scales[block] = code;
    return e8m0 ? e8m0_multiplier(code) : e4m3_multiplier(code, tensor.scale);
  }

  // Scales, encodes and stores one pack. Every lane of the warp must call this, because lanes that share a
  // quantisation block find its amax with shuffles.
  __device__ __forceinline__ void write(Pack pack, TensorScaling tensor, int64_t row, int64_t column,
                                        Origin origin) const {
    const int count = row < matrix.rows ? count_from(column, matrix.columns) : 0;
    if (block_multipliers != nullptr && matrix.packs_lie_in_one_block()) {
      const float multiplier = count > 0 ? block_multipliers[matrix.block_at(row, column)] : 0;
      unrolled([&](int i) { pack[i] *= multiplier; });
    } else if (block_multipliers != nullptr) {
      unrolled(
          [&](int i) { pack[i] *= i < count ? block_multipliers[matrix.block_at(row, column + i)] : 0; });
    } else {
      float multiplier = tensor.multiplier;
      if (matrix.block_scales != nullptr) {
        const int lanes = static_cast<int>(matrix.spec.block.columns) / kPack;
        const bool stores = count > 0 && (lane() & (lanes - 1)) == 0;
        const int64_t block = row * matrix.blocks_per_row + (column / kPack >> (__ffs(lanes) - 1));
        multiplier = scale_block(float_of(across_lanes(amax_bits(pack), Largest(), lanes)), tensor,
                                 stores ? block : -1);
      }
      unrolled([&](int i) { pack[i] *= multiplier; });
    }
    if (row >= matrix.rows || column >= round_up(matrix.columns, QuantizedTensor::kRowPadding)) return;
    store_codes(matrix.codes_at(row, column), matrix.spec.element.bits, encoder.codes(pack, count, origin));
  }

  __device__ void finish(uint32_t tile_amax) const {
    if (matrix.tensor_scale != nullptr && blockIdx.x == 0) *matrix.tensor_scale = tensor_scaling().scale;
    signals.give(tile_amax);
  }

  PackedMatrix matrix;
  Encoder encoder;
  Signals signals;
  const float* amax;
  const float* given_multiplier;
  const float* block_multipliers = nullptr;  // from an earlier pass, if shuffles cannot find the amax
  float element_max, reach;
};

}  // namespace mantissa::cuda
