#pragma once

#include <string>

#include "core/quantized_tensor.h"

namespace mantissa::kernels {

constexpr int64_t kFewRows = 16;

struct GemmOptions {
  bool transpose_a = false;
  bool transpose_b = false;
  Tensor bias{};            // FP32, one value for each column of the result
  bool accumulate = false;  // add to `out`, which must then be FP32
  Tensor rounded_bias{};    // optional: the bias in the dtype of `out`, which saves a GPU a conversion
  // If `accumulate_fast` holds for the operands, lets the accumulator keep as few as `kFastSumBits` mantissa
  // bits.
  bool fast_accumulation = false;
  // On the CPU, makes each row's result the same bits whatever the other rows are. It overrides
  // `fast_accumulation`, and gives up the processor's BF16 instructions.
  bool batch_invariant = false;

  // Whether this GEMM takes tokens through a layer in generation.
  bool is_generating(const QuantizedTensor& a) const {
    return (batch_invariant || a.rows == 1) && !transpose_a && transpose_b && !accumulate;
  }
  // Whether those are so few that reading `b` takes most of the time.
  bool is_row_product(const QuantizedTensor& a) const { return is_generating(a) && a.rows <= kFewRows; }
};

// out = a × b, for operands in any two formats. The stored values are multiplied as they are and summed in
// FP32, and the sum is rounded once, to the dtype of `out`. A GPU rounds the bias to that dtype too.
void gemm(const QuantizedTensor& a, const QuantizedTensor& b, const Tensor& out,
          const GemmOptions& options = {});

// GPT-2's GELU, applied to a product's FP32 sums before they are rounded.
struct GeluEpilogue {
  // The GELU's input. Forward writes the sums here; backward multiplies its sums by the GELU's derivative at
  // these values.
  Tensor input;
  bool backward = false;
  // Optional, FP32, and only in backward. Each column's sum of the result is rounded to the result's dtype
  // and added to this.
  Tensor column_sums{};
};

void gemm(const QuantizedTensor& a, const QuantizedTensor& b, const Tensor& out, const GemmOptions& options,
          const GeluEpilogue& gelu);

// Computes a weight gradient and its bias gradient together: the GEMM also adds each column's sum of `a` to
// the FP32 `column_sums`. `a` must be unquantised, and `transpose_a` set.
void gemm_and_sum(const QuantizedTensor& a, const QuantizedTensor& b, const Tensor& out,
                  const GemmOptions& options, const Tensor& column_sums);

// Hopper's and Ada's FP8 tensor cores add 32 products at a time to an accumulator of 13 mantissa bits, and
// drop the lower bits (Zhang and others, SageAttention2, 2024). Libraries usually move that sum to FP32 every
// few steps.
constexpr int kFastSumBits = 13;
constexpr int64_t kFastSumTerms = 32;
// Whether fast accumulation can apply: both formats must be FP8 with no block scales.
bool accumulate_fast(const QuantSpec& a, const QuantSpec& b);

// Whether BF16 holds every element times its block scale exactly.
bool exact_in_bf16(const QuantSpec& spec);
// Describes in words how this device multiplies the two formats.
std::string gemm_path(const QuantSpec& a, const QuantSpec& b, Device device);

class GemmKernels {
 public:
  static const GemmKernels& cpu();
  static const GemmKernels& cuda();
  virtual ~GemmKernels() = default;

  virtual void gemm(const QuantizedTensor& a, const QuantizedTensor& b, const Tensor& out,
                    const GemmOptions& options) const = 0;
  // The default is unfused: a GEMM into FP32, and then the activation.
  virtual void gemm_gelu(const QuantizedTensor& a, const QuantizedTensor& b, const Tensor& out,
                         const GemmOptions& options, const GeluEpilogue& gelu) const;
  // The default is unfused: the GEMM, and then the column sums.
  virtual void gemm_and_sum(const QuantizedTensor& a, const QuantizedTensor& b, const Tensor& out,
                            const GemmOptions& options, const Tensor& column_sums) const;
  virtual std::string path(const QuantSpec& a, const QuantSpec& b) const = 0;
};

}  // namespace mantissa::kernels
