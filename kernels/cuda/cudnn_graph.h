#pragma once

#include <compare>
#include <functional>
#include <optional>
#include <string>
#include <string_view>

#include "core/dtype.h"

namespace mantissa::cuda {

// One attention problem, forward or backward, over rows that each hold a token's queries, keys and values.
struct AttentionCase {
  int64_t batch, tokens, query_heads, key_heads, head_size;
  DType dtype;
  bool causal, backward;
  std::optional<float> scale{};  // by default 1 / sqrt(head size)
  bool has_bias = false;         // a term for each score, which all heads share
  int64_t window = 0;            // as in `AttentionSpec`, but 0 if it hides no key

  // The rows of the bias are padded, since each must be aligned to 16 bytes.
  int64_t bias_columns() const { return (tokens + 7) / 8 * 8; }
  auto operator<=>(const AttentionCase&) const = default;
};

// All the pointers must be aligned to 16 bytes. The `at_` pointers are gradients, for backward only.
struct AttentionPointers {
  std::byte* qkv;
  std::byte* values;
  std::byte* log_weights;
  std::byte* at_values = nullptr;
  std::byte* at_qkv = nullptr;
  std::byte* bias = nullptr;
};

// The GPU that a cuDNN graph is built for.
struct CudnnTarget {
  int capability;
  // Empty for this process's GPU. Otherwise cuDNN's JSON description of a GPU that need not be present;
  // graphs for such a target can be built but not run.
  std::string properties{};
};

// How many samples and key heads one cuDNN call handles. A piece with several samples has all their heads.
struct AttentionPiece {
  int64_t batch, key_heads;

  int64_t size() const { return batch * key_heads; }
};

struct CudnnGraph {
  std::function<void(const AttentionPointers&)> run;  // runs all pieces; empty if refused
  std::string refusal;
  bool supported = false;  // whether cuDNN offered an engine, which may still have failed to compile
  std::string engine;      // the engine's name and its knobs, which together pick the kernel
  AttentionPiece piece{};
  int64_t workspace_bytes = 0;
};

// Building is slow, since cuDNN may compile a kernel. If `engine` is given and cuDNN does not offer it, the
// graph is refused without compiling.
CudnnGraph build_cudnn_graph(const AttentionCase& c, AttentionPiece piece, const CudnnTarget& target,
                             std::string_view engine = {});

}  // namespace mantissa::cuda
