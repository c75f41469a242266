#pragma once

#include "core/philox.h"
#include "core/quantized_tensor.h"
#include "kernels/elementwise.h"
#include "kernels/hadamard.h"

namespace mantissa::kernels {

struct QuantizeOptions {
  Rounding rounding = Rounding::nearest_even;
  // Stochastic rounding takes a draw for each element. MS-EDEN takes one for each block, from a sixteenth of
  // `noise.first` on, in the order in which the blocks lie in the tensor.
  Noise noise{};
  // An int32 that becomes 1 if an input is not finite, since saturated codes no longer show that.
  Tensor non_finite{};
  // A delayed tensor scale, as the FP32 multiplier from values to elements. Without it, the scale follows
  // from the tensor's own amax.
  Tensor multiplier{};
  // An int32 that accumulates the maximum of itself and the bits of the tensor's amax.
  Tensor observed_amax{};
  // Only where `fuses_rotation` holds: quantises `hadamard` of the tensor, without ever storing that.
  Hadamard rotation{};
  int rotation_axis = 1;
};

bool fuses_rotation(const QuantSpec& spec, Device device);

// Quantises the matrix `x` to `spec`; short blocks at its edges act as if padded with zeros. If `x` is in
// that format already, the result shares its memory, and a non-finite element stays visible instead of
// setting the flag.
QuantizedTensor quantize(const Tensor& x, const QuantSpec& spec, const QuantizeOptions& options = {});

Tensor dequantize(const QuantizedTensor& matrix, DType dtype = DType::fp32);

// How to quantise a tensor for one GEMM.
struct QuantizeRequest {
  QuantSpec spec;
  QuantizeOptions options{};
};

// The operand of a GEMM that sums over a tensor's rows. Tensor cores need the summed axis last, so a backend
// may store the transpose.
struct ColumnwiseOperand {
  QuantizedTensor matrix;
  bool transposed = false;
};

struct Orientations {
  QuantizedTensor rowwise;
  ColumnwiseOperand columnwise;
};

// Quantises a tensor `rowwise`, for the GEMM that sums over its columns, and `columnwise`, for the one that
// sums over its rows. The codes equal those of `quantize`. Either request may be null, and both may be the
// same one. If the FP32 `column_sums` is defined, each column's sum before quantisation is added to it.
Orientations quantize_both(const Activated& x, const QuantizeRequest* rowwise,
                           const QuantizeRequest* columnwise, const Tensor& column_sums = {});

// Makes the columnwise operand from existing rowwise codes, which must be 8 bits each, in whole tiles of 32
// by 32, with no block scales.
ColumnwiseOperand as_columnwise(const QuantizedTensor& matrix);

// The state of delayed scaling, with one entry or row for each scaled tensor.
struct DelayedScales {
  Tensor observed;     // int32: the amax bits seen since the last commit
  Tensor history;      // FP32 [tensors, length]: a ring buffer of amaxes, with any loss scale divided out
  Tensor targets;      // FP32: the value that each tensor's amax is scaled to
  Tensor is_gradient;  // int32
  Tensor multipliers;  // FP32
};

// Moves each finite observed amax into column `position` of the history, and sets each multiplier from the
// largest amax in its row. `loss_scales` holds the loss scale of the step that ended, then that of the next.
// It does nothing if the optional word `held` is not zero.
void commit_scales(const DelayedScales& scales, int64_t position, const Tensor& loss_scales,
                   const Tensor& held = {});

class QuantizeKernels {
 public:
  static const QuantizeKernels& cpu();
  static const QuantizeKernels& cuda();
  virtual ~QuantizeKernels() = default;

  // Whether `quantize` applies a rotation to packed formats. It then finds the rotated tensor's amax itself.
  virtual bool rotates() const { return false; }
  // `amax` is defined only if the tensor scale is to be computed from it.
  virtual void quantize(const Tensor& x, const Tensor& amax, const QuantizeOptions& options,
                        const QuantizedTensor& out) const = 0;
  // Whether `quantize_fused` can write this format.
  virtual bool fuses(const QuantSpec& /*spec*/) const { return false; }
  // Writes both outputs in one pass over `x`; either may be undefined. `out.columnwise` is stored transposed.
  virtual void quantize_fused(const Activated& /*x*/, const Tensor& /*amax*/,
                              const QuantizeOptions& /*rowwise*/, const QuantizeOptions& /*columnwise*/,
                              const Orientations& /*out*/, const Tensor& /*column_sums*/) const {}
  virtual void dequantize(const QuantizedTensor& matrix, const Tensor& out) const = 0;
  virtual void commit_scales(const DelayedScales& scales, int64_t position, const Tensor& loss_scales,
                             const Tensor& held) const = 0;
};

}  // namespace mantissa::kernels
