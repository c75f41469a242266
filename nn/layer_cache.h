#pragma once

#include "autograd/layer_ops.h"

namespace mantissa {

// What a layer's attention remembers from earlier passes.
class LayerCache {
 public:
  virtual ~LayerCache() = default;

  // Stores the new tokens' keys and values, and attends over all tokens so far. Each token sees the same
  // rounding of keys and values, however the tokens are split over calls.
  virtual Tensor attend(const Tensor& qkv, const Heads& heads, const AttentionOptions& options) = 0;
  Tensor attend(const Tensor& qkv, const Heads& heads) { return attend(qkv, heads, {}); }
};

}  // namespace mantissa
