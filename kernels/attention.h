#pragma once

// Attention over `qkv`, which is [batch, tokens, heads.columns()]. The matrix of scores is never stored.

#include <cmath>
#include <string>

#include "core/heads.h"
#include "core/host_device.h"
#include "kernels/operands.h"

namespace mantissa::kernels {

struct AttentionSpec {
  Heads heads;
  bool causal = true;
  // Optional, FP32 [batch, tokens]. No query sees a key whose entry is zero, and a query that
  // sees no key gives zeros.
  Tensor key_mask{};
  std::optional<float> scale{};
  // These two need `causal`. A query sees at most the `window` latest keys, unless that is 0, and none before
  // its entry in `document_starts`, which is int32 [batch, tokens] and optional. It always
  // sees its own.
  int64_t window = 0;
  Tensor document_starts{};

  float score_scale() const { return scale.value_or(1 / std::sqrt(static_cast<float>(heads.size))); }
  // Whether any key is hidden for a reason other than being in the future.
  bool is_masked() const { return key_mask.defined() || window > 0 || document_starts.defined(); }
};

// The earliest key that each query of an `AttentionSpec` sees, for both backends' kernels.
class FirstKeys {
 public:
  FirstKeys(const Tensor& qkv, const AttentionSpec& spec)
      : tokens_(qkv.shape()[1]), window_(spec.window), starts_(spec.document_starts.data<int32_t>()) {}

  MANTISSA_HOST_DEVICE int64_t of(int64_t sequence, int64_t query) const {
    const int64_t start =
        starts_ != nullptr ? smaller<int64_t>(starts_[sequence * tokens_ + query], query) : 0;
    return larger<int64_t>(start, window_ > 0 ? query + 1 - window_ : 0);
  }

  // The earliest key that any of the queries from `first` to `end` sees. The kernels skip the keys before it.
  MANTISSA_HOST_DEVICE int64_t earliest(int64_t sequence, int64_t first, int64_t end) const {
    int64_t key = of(sequence, first);
    for (int64_t query = first + 1; starts_ != nullptr && query < smaller(end, tokens_); ++query)
      key = smaller(key, of(sequence, query));
    return larger<int64_t>(key, 0);
  }

 private:
  int64_t tokens_, window_;
  const int32_t* starts_;
};

struct AttentionOutputs {
  Tensor values;       // [batch, tokens, query columns]
  Tensor log_weights;  // FP32 [batch, query heads, tokens]: the logarithm of each softmax's denominator
};

// Throws if the arguments do not fit together, as `attention` does.
void check_attention(const Tensor& qkv, const AttentionSpec& spec);
AttentionOutputs attention(const Tensor& qkv, const AttentionSpec& spec);
// The outputs that backward needs. `values` is dropped if the device's backward does not read it.
AttentionOutputs kept_for_backward(const AttentionOutputs& out);
// Returns the gradient of `qkv`.
Tensor attention_backward(const Tensor& qkv, const AttentionOutputs& kept, const Tensor& gradient,
                          const AttentionSpec& spec);

// Describes in words how the device computes attention for `sequences` of shape [batch, tokens].
std::string attention_path(const Shape& sequences, DType dtype, const AttentionSpec& spec, Device device);

// RoPE: rotates each query and key head, pairing element i with element i + size/2. `cos_sin` is FP32
// [tokens, size]: a token's cosines, then its sines, or [batch, tokens, size].
// The inverse rotation is also RoPE's backward.
Tensor rotate(const Tensor& qkv, const Heads& heads, const Tensor& cos_sin, bool inverse);
// RoPE's backward, with the result quantised as requested by the linear layer that produced `qkv`.
Orientations rotate_back(const Tensor& gradient, const Heads& heads, const Tensor& cos_sin,
                         const OperandRequest& request);

class AttentionKernels {
 public:
  static const AttentionKernels& cpu();
  static const AttentionKernels& cuda();
  virtual ~AttentionKernels() = default;

  virtual void forward(const Tensor& qkv, const AttentionSpec& spec, const AttentionOutputs& out) const = 0;
  virtual bool backward_reads_values() const = 0;
  virtual std::string path(const Shape& sequences, DType dtype, const AttentionSpec& spec) const = 0;
  virtual void backward(const Tensor& qkv, const AttentionOutputs& kept, const Tensor& gradient,
                        const AttentionSpec& spec, const Tensor& out) const = 0;
  virtual void rotate(const Tensor& qkv, const Heads& heads, const Tensor& cos_sin, bool inverse,
                      const Tensor& out) const = 0;
  // Optional: if `fuses` is true, `rotate_back` applies the inverse rotation and quantises in one kernel.
  virtual bool fuses(const Tensor& /*gradient*/, const Heads& /*heads*/, const Tensor& /*cos_sin*/,
                     const RowCast& /*cast*/) const {
    return false;
  }
  virtual void rotate_back(const Tensor& /*gradient*/, const Heads& /*heads*/, const Tensor& /*cos_sin*/,
                           const RowCast& /*cast*/) const {}
};

}  // namespace mantissa::kernels
