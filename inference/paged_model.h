#pragma once

#include "models/tapped_forward.h"
#include "nn/paged_cache.h"

namespace mantissa {

// The tokens of a pass, with their positions and their rows in the cache.
struct TokenPass {
  explicit TokenPass(const CacheFormat& format) : paged(format) {}

  int32_t size() const { return static_cast<int32_t>(tokens.size()); }
  // As `PagedPass::add`. Positions count from `first`.
  void add(int32_t token, int64_t trunk, uint64_t branch = 0, int32_t first = 0);
  // Makes the tensors, after the last token.
  void seal(Device device);

  PagedPass paged;
  std::vector<int32_t> tokens, positions;
  Tensor token_ids, position_ids;  // [rows, 1]
  int64_t capacity = 0;            // the largest of its sequences'
};

Tensor ids_on(Device device, const std::vector<int32_t>& values);
// The rows of `matrix` with these numbers.
Tensor rows_of(const Tensor& matrix, const std::vector<int32_t>& rows);
// FP32 [rows, vocabulary], for some rows of the hidden state of `all`.
Tensor logits_of(const Logits& all, const Tensor& hidden);

// The device that holds the model. Throws if the model is sharded or split.
Device device_of(const Module& model);

ModelStates forward_paged(LanguageModel& model, PagedCache& cache, const TokenPass& pass,
                          std::span<const int64_t> taps = {});

}  // namespace mantissa
