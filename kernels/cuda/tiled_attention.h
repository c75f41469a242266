// Our own attention, in FP32 without tensor cores. It serves FP32 and what cuDNN refuses, and is cuDNN's
// check.
#pragma once

#include "kernels/attention.h"

namespace mantissa::cuda {

void tiled_attention(const Tensor& qkv, const kernels::AttentionSpec& spec,
                     const kernels::AttentionOutputs& out);
void tiled_attention_backward(const Tensor& qkv, const kernels::AttentionOutputs& kept,
                              const Tensor& gradient, const kernels::AttentionSpec& spec, const Tensor& out);

}  // namespace mantissa::cuda
