#pragma once

// Attention over keys and values that lie in pages. A block is the pages of all heads for some consecutive
// slots of a sequence, and a sequence's table lists its blocks.

#include <array>
#include <span>

#include "core/heads.h"
#include "core/host_device.h"
#include "core/quantized_tensor.h"

namespace mantissa::kernels {

constexpr int32_t kBlockTokens = 16;
// KIVI quantises this many tokens at a time, and its blocks have that size.
constexpr int32_t kKiviGroup = 32;

// One token of a pass. It sees the slots from `first` up to `trunk`, and then the slot `trunk + i` for each
// bit i of `branch`. The last of those is its own. A key's position is its place in that series, counted from
// slot 0, so a node of a draft tree sees exactly what it would see in plain decoding.
struct PagedRow {
  static constexpr int64_t kWords = 6;

  MANTISSA_HOST_DEVICE int32_t position() const {
    int32_t keys = trunk;
    for (uint64_t bits = branch; bits != 0; bits &= bits - 1) ++keys;
    return keys - 1;
  }
  MANTISSA_HOST_DEVICE int32_t slot_at(int32_t position) const {
    if (position < trunk) return position;
    int32_t slot = trunk;
    for (int32_t skipped = position - trunk; (branch >> (slot - trunk) & 1) == 0 || skipped-- > 0;) ++slot;
    return slot;
  }
  MANTISSA_HOST_DEVICE int32_t first_position(int64_t window) const {
    return static_cast<int32_t>(larger<int64_t>(first, window > 0 ? position() + 1 - window : 0));
  }
  // With KIVI, the keys before the row's own group are packed, and the values before the group before it.
  MANTISSA_HOST_DEVICE int32_t packed_slots(bool of_keys) const {
    return (position() / kKiviGroup - (of_keys ? 0 : 1)) * kKiviGroup;
  }
  MANTISSA_HOST_DEVICE int32_t recent_block(int32_t slot) const { return 2 * seat + slot / kKiviGroup % 2; }

  uint64_t branch = 0;
  int32_t trunk = 0, first = 0;
  int32_t table = 0;  // where its sequence's table starts
  int32_t seat = 0;   // with KIVI, which pair of recent blocks its sequence has
};
static_assert(sizeof(PagedRow) == PagedRow::kWords * sizeof(int32_t));

// `values` has a row for each block, head and slot, in that order. So has `keys`, but within a page its
// bytes, or its elements if they are wider, are transposed, and so are its scales. A vector then holds one
// channel of many keys.
struct Pages {
  QuantizedTensor keys, values;
};

struct PagedSpec {
  Heads heads;
  float scale;
  int64_t window;
  Tensor rows;    // int32 [rows, PagedRow::kWords]; a sequence's rows are consecutive
  Tensor tables;  // int32
  Pages pages;
  // Only with KIVI. The newest tokens are here in FP16, and a sequence's rows must lie in one group. The keys
  // in `pages` then have a row for each block, head and channel, and scales and zero points are in FP16.
  Pages recent{};

  bool is_kivi() const { return recent.keys.defined(); }
};

// From [rows, heads.columns()], whose keys and values are in the pages already, to [rows, query columns]. On
// the CPU, each sum runs over the positions in order, so a row's bits depend only on what it sees.
Tensor paged_attention(const Tensor& qkv, const PagedSpec& spec);

// The codes or the scales of many tokens, with strides in bytes.
struct TokenArray {
  MANTISSA_HOST_DEVICE std::byte* at(int32_t token, int64_t head) const {
    return data + token / block_tokens * block_stride + token % block_tokens * slot_stride +
           head * head_stride;
  }

  std::byte* data;
  int32_t block_tokens;
  int64_t block_stride, head_stride, slot_stride, unit_stride;
};

struct TokenCopy {
  static constexpr size_t kMostArrays = 4;

  TokenArray from, to;
  int32_t heads, units, unit_bytes;
};

// Copies each token of `sources` to the matching one of `targets`, one after the other. Both are int32, and
// number a slot as block × block_tokens + its place in the block. Without `sources`, they count up from 0.
void copy_tokens(std::span<const TokenCopy> arrays, const Tensor& sources, const Tensor& targets);

class PagedAttentionKernels {
 public:
  static const PagedAttentionKernels& cpu();
  static const PagedAttentionKernels& cuda();
  virtual ~PagedAttentionKernels() = default;

  virtual void attend(const Tensor& qkv, const PagedSpec& spec, const Tensor& out) const = 0;
  virtual void copy(std::span<const TokenCopy> arrays, const Tensor& sources,
                    const Tensor& targets) const = 0;
};

}  // namespace mantissa::kernels
