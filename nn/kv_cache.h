#pragma once

#include <cstdint>
#include <memory>
#include <string_view>
#include <vector>

namespace mantissa {

class LayerCache;
struct CacheFormat;

// The keys and values of the tokens that a transformer has seen, for a batch of sequences of one length.
class KvCache {
 public:
  // Has room for `capacity` tokens of each sequence. The format is "auto", for the activations' dtype, or
  // bf16, fp16, fp8, int8, fp4, kivi4 or kivi2. Memory is allocated on first use.
  explicit KvCache(int64_t capacity, std::string_view format = "auto");
  ~KvCache();

  int64_t capacity() const { return capacity_; }
  int64_t length() const;
  // The size of the tokens stored so far, not of the whole capacity.
  int64_t bytes() const;
  void clear();
  LayerCache& layer(size_t index);

 private:
  class Layer;

  int64_t capacity_;
  const CacheFormat& format_;
  std::vector<std::unique_ptr<Layer>> layers_;
};

}  // namespace mantissa
