#pragma once

#include "core/philox.h"
#include "kernels/cuda/values.h"

namespace mantissa::cuda {

// The 16-bit draws of a tensor's elements. Neighbours share a Philox block, so it keeps the last one.
class Draws {
 public:
  __device__ explicit Draws(const Noise& noise) : noise_(noise) {}

  __device__ uint32_t of(int64_t element) {
    const uint64_t draw = noise_.first + element;
    if (const uint64_t block = draw / RandomStream::kNoisePerBlock; block != block_) {
      block_ = block;
      words_ = noise_.current().block(block);
    }
    return RandomStream::noise_in(words_, draw);
  }

 private:
  Noise noise_;
  uint64_t block_ = ~uint64_t{0};
  PhiloxWords words_{};
};

}  // namespace mantissa::cuda
