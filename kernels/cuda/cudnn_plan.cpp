#include "kernels/cuda/cudnn_plan.h"

#include <algorithm>
#include <vector>

#include "core/check.h"

namespace mantissa::cuda {
namespace {

// Builds a graph whose workspace fits `limit`, if one does. Each attempt may compile a kernel, so the last
// attempt's workspace size is used to skip pieces that would be too large.
CudnnGraph build_within(const AttentionCase& c, const CudnnTarget& target, int64_t limit) {
  const std::vector<AttentionPiece> pieces = pieces_of(c);
  auto piece = pieces.begin();
  CudnnGraph graph = build_cudnn_graph(c, *piece, target);
  while (graph.run && graph.workspace_bytes > limit && piece + 1 != pieces.end()) {
    const int64_t bytes_each = graph.workspace_bytes / piece->size();
    piece = std::find_if(piece + 1, pieces.end() - 1,
                         [&](AttentionPiece smaller) { return smaller.size() * bytes_each <= limit; });
    graph = build_cudnn_graph(c, *piece, target);
  }
  return graph;
}

// A failure to compile is blamed on the shape, unless the simplest case fails to compile too.
bool installation_is_broken(const CudnnGraph& refused, const CudnnTarget& target) {
  if (refused.refusal.find("PREREQUISITE_MISSING") != std::string::npos) return true;
  constexpr AttentionCase kPlainest{1, 128, 1, 1, 64, DType::bf16, true, false};
  return refused.supported && !build_cudnn_graph(kPlainest, {1, 1}, target).run;
}

}  // namespace

CudnnGraph plan_attention(const AttentionCase& c, const CudnnTarget& target, int64_t workspace_limit) {
  CudnnGraph graph = build_within(c, target, workspace_limit);
  if (graph.run) return graph;
  require(!installation_is_broken(graph, target),
          "cuDNN cannot build its attention, so it may be installed only in part; CUDNN_LOGLEVEL_DBG=2 says "
          "more. {:.600}",
          graph.refusal);
  if (const size_t reason = graph.refusal.find("Reason:"); reason != std::string::npos)
    graph.refusal.erase(0, reason);
  if (graph.refusal.empty()) graph.refusal = "cuDNN has no engine for it";
  return graph;
}

AttentionCase shortest_trial(const AttentionCase& c) {
  return {1,
          72,
          c.query_heads / c.key_heads * 2,
          2,
          c.head_size,
          c.dtype,
          c.causal,
          c.backward,
          {},
          c.has_bias,
          c.window > 0 ? 37 : 0};
}

AttentionTrial plan_trial(const AttentionCase& c, const CudnnGraph& plan, const CudnnTarget& target) {
  AttentionCase trial = shortest_trial(c);
  while (true) {
    CudnnGraph graph = build_cudnn_graph(trial, {trial.batch, trial.key_heads}, target, plan.engine);
    if (graph.run) return {trial, std::move(graph)};
    if (trial.tokens >= c.tokens) return {c, plan};
    trial.tokens = 2 * trial.tokens - 8;  // stays 8 past a power of two, like the first trial
  }
}

}  // namespace mantissa::cuda
