#pragma once

// The fused ops of a transformer. An op that takes a `Parameter` adds directly to that parameter's FP32
// gradient.

#include <optional>

#include "autograd/parameter.h"
#include "core/heads.h"

namespace mantissa {

// x·weightᵀ + bias, for a weight of [out, in]. Its three GEMMs follow the run's precision.
Var linear(const Var& x, Parameter& weight, Parameter* bias = nullptr);

// Looks up the rows of `table` at the int32 `ids`. The result has the residual stream's dtype, usually FP32.
// The `padding` row gets no gradient from this op.
Var embedding(const Tensor& ids, Parameter& table, std::optional<int64_t> padding = {});

struct NormSpec {
  Parameter* gain = nullptr;
  Parameter* bias = nullptr;  // optional
  bool centered = true;       // LayerNorm subtracts the mean, and RMSNorm does not
  float epsilon = 1e-5F;
  bool zero_centered_gain = false;  // the norm multiplies by 1 + gain
};

struct Normed {
  // The residual stream: x + branch in the precision's `residual` dtype, or just x if there is no branch.
  // Continue from this value, so that backward can add the stream's and the norm's gradients in one kernel.
  Var stream;
  Var normed;
};

// Normalises x + branch along the last axis; `branch` may be undefined.
Normed add_and_norm(const Var& x, const Var& branch, const NormSpec& spec);

struct AttentionOptions {
  bool causal = true;
  // Optional, [batch, tokens] of any floating dtype or int32, with zeros at padding. No query sees a padded
  // key, and a query that sees no key gives zeros. On a GPU, a mask takes our FP32 kernel, which is slower
  // than cuDNN's.
  Tensor key_mask{};
  std::optional<float> scale{};  // of the scores; by default 1 / sqrt(head size)
  // The next two need `causal`. With a window, a query sees only that many keys, its own included.
  int64_t window = 0;
  Tensor document_starts{};  // optional, as in `Sequences`
};

// Scaled dot-product attention, from [batch, tokens, heads.columns()] to [batch, tokens, query columns].
Var attention(const Var& qkv, const Heads& heads, bool causal = true);
Var attention(const Var& qkv, const Heads& heads, const AttentionOptions& options);

// Applies RoPE to the queries and keys. `cos_sin` is FP32 [tokens, head size]: each token's cosines, then its
// sines. If the rows' positions differ, it is [batch, tokens, head size].
Var rope(const Var& qkv, const Heads& heads, const Tensor& cos_sin);

// silu(gate) × up, where the first half of the last axis is the gate and the second half is up.
Var swiglu(const Var& gate_up);

}  // namespace mantissa
