#include "nn/kv_cache.h"

#include <numeric>

#include "core/check.h"
#include "nn/paged_cache.h"

namespace mantissa {

// Each sequence has its own run of the pool's blocks.
class KvCache::Layer final : public LayerCache {
 public:
  Layer(const CacheFormat& format, int64_t capacity) : format_(format), capacity_(capacity) {}

  Tensor attend(const Tensor& qkv, const Heads& heads, const AttentionOptions& options) override {
    const int64_t batch = qkv.shape()[0], tokens = qkv.shape()[1];
    require(tokens <= capacity_ - length,
            "the key-value cache holds {} of {} tokens, and has no room for {} more", length, capacity_,
            tokens);
    require(!pages_ || batch == batch_, "the key-value cache holds {} sequences, not {}", batch_, batch);
    std::vector<int32_t> blocks(ceil_div(capacity_, format_.block_tokens()));
    require(batch * capacity_ < INT32_MAX / 2, "a key-value cache cannot hold {} sequences of {} tokens",
            batch, capacity_);
    if (!pages_) pages_.emplace(format_, batch * std::ssize(blocks), batch_ = batch);
    PagedPass pass(format_);
    for (int32_t sequence = 0; sequence < batch; ++sequence) {
      std::iota(blocks.begin(), blocks.end(), sequence * std::ssize(blocks));
      pass.begin_sequence(blocks, format_.block_tokens(), sequence);
      for (int64_t token = 1; token <= tokens; ++token) pass.add(static_cast<int32_t>(length + token));
    }
    pass.seal(qkv.device());
    Tensor attended = pages_->attend(qkv, heads, options, pass);
    length += tokens;
    return attended;
  }

  int64_t bytes() const { return pages_ ? batch_ * pages_->bytes_of(length) : 0; }

  int64_t length = 0;

 private:
  const CacheFormat& format_;
  int64_t capacity_, batch_ = 0;
  std::optional<LayerPages> pages_;
};

KvCache::KvCache(int64_t capacity, std::string_view format)
    : capacity_(capacity), format_(cache_format_named(format)) {
  require(capacity >= 1, "a key-value cache needs room for a token at least, not {}", capacity);
}

KvCache::~KvCache() = default;

int64_t KvCache::length() const { return layers_.empty() ? 0 : layers_.back()->length; }

int64_t KvCache::bytes() const {
  int64_t total = 0;
  for (const auto& layer : layers_) total += layer->bytes();
  return total;
}

void KvCache::clear() { layers_.clear(); }

LayerCache& KvCache::layer(size_t index) {
  while (layers_.size() <= index) layers_.push_back(std::make_unique<Layer>(format_, capacity_));
  return *layers_[index];
}

}  // namespace mantissa
