// One call of cuBLASLt, in row-major terms, with its descriptors and algorithm cached.
#pragma once

#include <library_types.h>

#include <cstdint>
#include <string>

namespace mantissa::cuda {

// What a scale pointer holds: one float, or a byte for each block, in the tiles of `tile_block_scales`.
enum class ScaleLayout : uint8_t { scalar, e8m0_per_32, e4m3_per_16 };

struct LtOperand {
  const void* data = nullptr;
  cudaDataType_t type = CUDA_R_32F;
  int64_t stride = 0;       // of its stored rows, in elements
  bool summed_last = true;  // whether those rows run along the axis that is summed over
  const void* scales = nullptr;
};

// out[rows, columns] = alpha × left × right + beta × out + bias.
struct LtProduct {
  LtOperand left, right;
  int64_t rows = 0, columns = 0, depth = 0;
  void* out = nullptr;
  cudaDataType_t out_type = CUDA_R_32F;
  const void* bias = nullptr;  // of `out_type`
  bool accumulate = false;
  bool tf32 = false;
  ScaleLayout scale_layout = ScaleLayout::scalar;
  // Optional, on the device, from `alpha_and_beta`. Otherwise alpha is 1.
  const float* factors = nullptr;
};

// Where beta stands after alpha, in floats. cuBLASLt wants even scalars aligned to 16 bytes.
constexpr int kBetaOffset = 4;

void cublaslt_multiply(const LtProduct& product);

}  // namespace mantissa::cuda
