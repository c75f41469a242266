#pragma once

#include <string>

#include "core/quantized_tensor.h"

namespace mantissa::kernels {

struct GemmOptions {
  bool transpose_a = false;
  bool transpose_b = false;
  Tensor bias{};            // FP32, one value for each column of the result
  bool accumulate = false;  // add to `out`, which must then be FP32

  // One token through a layer, as in generation. Reading `b` is then all the work.
  bool is_row_product(const QuantizedTensor& a) const {
    return a.rows == 1 && !transpose_a && transpose_b && !accumulate;
  }
};

// out = a × b, for operands in any two formats. The stored values are multiplied as they are and summed in
// FP32, and the sum is rounded once, to the dtype of `out`. A GPU rounds the bias to that dtype too.
void gemm(const QuantizedTensor& a, const QuantizedTensor& b, const Tensor& out,
          const GemmOptions& options = {});

// Whether BF16 holds every element times its block scale.
bool exact_in_bf16(const QuantSpec& spec);
// How this device multiplies the two formats, in words.
std::string gemm_path(const QuantSpec& a, const QuantSpec& b, Device device);

class GemmKernels {
 public:
  static const GemmKernels& cpu();
  static const GemmKernels& cuda();
  virtual ~GemmKernels() = default;

  virtual void gemm(const QuantizedTensor& a, const QuantizedTensor& b, const Tensor& out,
                    const GemmOptions& options) const = 0;
  virtual std::string path(const QuantSpec& a, const QuantSpec& b) const = 0;
};

}  // namespace mantissa::kernels
