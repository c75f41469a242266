#pragma once

#include <compare>
#include <functional>
#include <string>

#include "core/dtype.h"

namespace mantissa::cuda {

// One direction of attention over packed rows of queries, keys and values.
struct AttentionCase {
  int64_t batch, tokens, query_heads, key_heads, head_size;
  DType dtype;
  bool causal, backward;

  auto operator<=>(const AttentionCase&) const = default;
};

// All aligned to 16 bytes.
struct AttentionPointers {
  std::byte* qkv;
  std::byte* values;
  std::byte* log_weights;
  std::byte* at_values = nullptr;
  std::byte* at_qkv = nullptr;
};

struct CudnnGraph {
  std::function<void(const AttentionPointers&)> run;  // empty if refused
  std::string refusal;
};

constexpr int64_t kAttentionWorkspaceLimit = int64_t{1} << 30;

// Slow, since cuDNN may compile a kernel. Backward runs in pieces whose workspace is within the limit, down
// to one key head of one sample.
CudnnGraph build_cudnn_graph(const AttentionCase& c, int64_t workspace_limit = kAttentionWorkspaceLimit);

}  // namespace mantissa::cuda
