#pragma once

// Keys and values in a pool of blocks, as in PagedAttention (Kwon and others, 2023).

#include <deque>
#include <optional>
#include <vector>

#include "core/non_copyable.h"
#include "kernels/paged_attention.h"
#include "nn/layer_cache.h"

namespace mantissa {

struct CacheFormat {
  std::optional<QuantSpec> spec{};  // by default the activations' dtype; no block spans two heads
  // With KIVI, the newest tokens stay in FP16 and are quantised a group at a time. Each key channel then
  // shares a scale over a group's tokens, and values stay in FP16 for one group longer.
  bool is_kivi = false;

  int32_t block_tokens() const { return is_kivi ? kernels::kKiviGroup : kernels::kBlockTokens; }
  // The bytes of one token's keys and values in one layer's pool.
  int64_t token_bytes(const Heads& heads, DType activations) const;
};

const CacheFormat& cache_format_named(std::string_view name);

// The tokens of one forward pass: where each one's keys go, and which keys it sees.
class PagedPass {
 public:
  explicit PagedPass(const CacheFormat& format) : format_(format) {}

  // The rows that follow belong to a sequence with these blocks, each of `block_tokens`, which is a multiple
  // of the format's.
  void begin_sequence(std::span<const int32_t> blocks, int32_t block_tokens, int32_t seat);
  // The arguments are as in `PagedRow`.
  void add(int32_t trunk, uint64_t branch = 0, int32_t first = 0);
  // Makes the tensors below, after the last row.
  void seal(Device device);

  const std::vector<kernels::PagedRow>& rows() const { return rows_; }
  int32_t block_of(const kernels::PagedRow& row, int32_t slot) const {
    return tables_[row.table + slot / format_.block_tokens()];
  }

  Tensor row_words, tables, places;

 private:
  CacheFormat format_;
  std::vector<kernels::PagedRow> rows_;
  std::vector<int32_t> tables_, places_;
  kernels::PagedRow sequence_;
};

// One layer's pool, which is allocated on first use.
class LayerPages {
 public:
  // `seats` is the most sequences that run at once.
  LayerPages(const CacheFormat& format, int64_t blocks, int64_t seats)
      : format_(format), blocks_(blocks), seats_(seats) {}

  Tensor attend(const Tensor& qkv, const Heads& heads, const AttentionOptions& options,
                const PagedPass& pass);
  // As `kernels::copy_tokens`. With KIVI it copies among the recent blocks.
  void copy(const Tensor& sources, const Tensor& targets) const;
  // What a sequence of this length holds.
  int64_t bytes_of(int64_t tokens) const;

 private:
  void allocate(const Heads& heads, DType dtype, Device device);
  const kernels::Pages& newest() const { return format_.is_kivi ? recent_ : pages_; }
  void store(const Tensor& qkv, const Tensor& places) const;
  void pack_group(const PagedPass& pass, const kernels::PagedRow& row) const;

  const CacheFormat& format_;
  int64_t blocks_, seats_;
  Heads heads_;
  kernels::Pages pages_, recent_;
};

// The pools of all layers, with the pass that they are in.
class PagedCache : NonCopyable {
 public:
  PagedCache(const CacheFormat& format, int64_t blocks, int64_t seats)
      : format_(format), blocks_(blocks), seats_(seats) {}

  const CacheFormat& format() const { return format_; }
  // The result is valid as long as `pass` is.
  LayerCache& layer(size_t index, const PagedPass& pass);

  // Slots of sequences that are given as for `PagedPass::begin_sequence`.
  struct Slot {
    std::span<const int32_t> blocks;
    int32_t seat, slot;
  };
  // Copies each pair's first slot to its second, in order.
  void copy(std::span<const std::pair<Slot, Slot>> pairs, int32_t block_tokens, Device device);

 private:
  struct Layer final : LayerCache {
    explicit Layer(const LayerPages& own) : pages(own) {}
    Tensor attend(const Tensor& qkv, const Heads& heads, const AttentionOptions& options) override {
      return pages.attend(qkv, heads, options, *pass);
    }

    LayerPages pages;
    const PagedPass* pass = nullptr;
  };

  const CacheFormat& format_;
  int64_t blocks_, seats_;
  std::deque<Layer> layers_;
};

}  // namespace mantissa
