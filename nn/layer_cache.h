#pragma once

#include "core/heads.h"
#include "core/quant_spec.h"
#include "core/tensor.h"

namespace mantissa {

// One layer's part of a `KvCache`.
class LayerCache {
 public:
  virtual ~LayerCache() = default;

  // Stores the new tokens' keys and values, and attends over all. However the tokens are split over calls,
  // each sees the same rounding.
  Tensor attend(const Tensor& qkv, const Heads& heads);
  int64_t length() const { return length_; }
  virtual int64_t bytes() const = 0;

 protected:
  explicit LayerCache(int64_t capacity) : capacity_(capacity) {}
  virtual Tensor attend_and_store(const Tensor& qkv, const Heads& heads) = 0;

  int64_t capacity_;

 private:
  int64_t length_ = 0, batch_ = 0;
};

struct CacheFormat {
  QuantSpec spec;  // a block of a whole row stands for one head
  // If above 1, the newest tokens wait in FP16 until so many are there. Keys then share a scale along those
  // tokens, and values wait for one group more.
  int64_t group = 1;
};

std::unique_ptr<LayerCache> packed_cache(int64_t capacity, const CacheFormat& format);

}  // namespace mantissa
