// Attention on cuDNN. It agrees with our tiled kernel on every tensor's meaning, so either can take either
// direction.
#pragma once

#include "kernels/attention.h"

namespace mantissa::cuda {

// These do nothing and return false if cuDNN does not take the case.
bool cudnn_attention(const Tensor& qkv, const kernels::AttentionSpec& spec,
                     const kernels::AttentionOutputs& out);
bool cudnn_attention_backward(const Tensor& qkv, const kernels::AttentionOutputs& kept,
                              const Tensor& gradient, const kernels::AttentionSpec& spec, const Tensor& out);

// Which kernel takes each direction, and why if it is ours.
std::string cudnn_attention_path(const Shape& sequences, DType dtype, const kernels::AttentionSpec& spec);

}  // namespace mantissa::cuda
