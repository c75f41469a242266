#include "kernels/cuda/cudnn_attention.h"

#include <map>
#include <set>

#include "core/gpu.h"
#include "core/note.h"
#include "kernels/backend.h"
#include "kernels/cuda/cudnn_plan.h"
#include "kernels/cuda/document_bias.h"
#include "kernels/cuda/self_check.h"
#include "kernels/cuda/tiled_attention.h"
#include "kernels/elementwise.h"

namespace mantissa::cuda {
namespace {

using kernels::AttentionOutputs;
using kernels::AttentionSpec;

AttentionCase case_of(const Shape& sequences, DType dtype, const AttentionSpec& spec, bool backward) {
  return {sequences[0],
          sequences[1],
          spec.heads.queries,
          spec.heads.keys,
          spec.heads.size,
          dtype,
          spec.causal,
          backward,
          spec.scale,
          spec.document_starts.defined(),
          spec.window < sequences[1] ? spec.window : 0};
}

// Says why the case must take our kernel whatever cuDNN supports, or nothing.
const char* obstacle(const AttentionSpec& spec) {
  // With a large scale, as the monitor uses, scores could outweigh the bias that hides other documents.
  const bool has_other_mask =
      spec.key_mask.defined() || (spec.document_starts.defined() && spec.score_scale() > 1);
  return has_other_mask ? "there is a mask" : nullptr;
}

Tensor bias_for(const Tensor& qkv, const AttentionSpec& spec) {
  if (!spec.document_starts.defined()) return {};
  return document_bias(qkv, spec, case_of(qkv.shape(), qkv.dtype(), spec, false).bias_columns());
}

// Documents whose ends do not fall on those of tiles.
Tensor trial_documents(const AttentionCase& c) {
  std::vector<int32_t> starts(c.batch * c.tokens);
  for (int64_t at = 0; at < std::ssize(starts); ++at)
    starts[at] = static_cast<int32_t>(at % c.tokens / 29 * 29);
  return Tensor::from_ints({c.batch, c.tokens}, starts).to(Device::cuda);
}

void check_trial(const AttentionCase& c, const CudnnGraph& graph) {
  const AttentionSpec spec{.heads = {c.query_heads, c.key_heads, c.head_size},
                           .causal = c.causal,
                           .scale = c.scale,
                           .window = c.window,
                           .document_starts = c.has_bias ? trial_documents(c) : Tensor()};
  const Tensor qkv = trial_values("qkv", {c.batch, c.tokens, spec.heads.columns()}, c.dtype);
  const Tensor gradient = trial_values("gradient", qkv.shape().with(-1, spec.heads.query_columns()), c.dtype);
  const auto outputs = [&] {
    return AttentionOutputs{kernels::empty_like(gradient),
                            Tensor::empty({c.batch, c.query_heads, c.tokens}, DType::fp32, Device::cuda)};
  };
  const Tensor bias = bias_for(qkv, spec);
  const AttentionOutputs ours = outputs();
  tiled_attention(qkv, spec, ours);
  if (!c.backward) {
    const AttentionOutputs theirs = outputs();
    graph.run({.qkv = qkv.data(),
               .values = theirs.values.data(),
               .log_weights = theirs.log_weights.data(),
               .bias = bias.data()});
    require_agreement("cuDNN's attention", theirs.values, ours.values);
    return require_agreement("cuDNN's attention", theirs.log_weights, ours.log_weights);
  }
  const Tensor our_gradient = kernels::empty_like(qkv);
  const Tensor their_gradient = kernels::empty_like(qkv);
  tiled_attention_backward(qkv, ours, gradient, spec, our_gradient);
  graph.run({qkv.data(), ours.values.data(), ours.log_weights.data(), gradient.data(), their_gradient.data(),
             bias.data()});
  require_agreement("cuDNN's attention gradient", their_gradient, our_gradient);
}

CudnnGraph checked_graph(const AttentionCase& c) {
  if (c.dtype == DType::fp32) return {.refusal = "cuDNN has no FP32"};
  if (c.head_size % 8 != 0) return {.refusal = "cuDNN needs a head size that 8 divides"};
  if (c.batch * c.tokens == 0) return {.refusal = "there are no tokens"};
  // This avoids a known cuDNN defect, which gives NaN when all of a query's scores are below about -89.
  if (c.backward && !c.causal && c.tokens % 128 == 64 && gpu().capability == 90)
    return {.refusal = "cuDNN can give NaN at this length"};
  const CudnnTarget target{gpu().capability};
  CudnnGraph plan = plan_attention(c, target);
  static std::set<std::pair<AttentionCase, std::string>> passed;
  if (const std::pair kernel{shortest_trial(c), plan.engine}; plan.run && !passed.contains(kernel)) {
    const AttentionTrial trial = plan_trial(c, plan, target);
    check_trial(trial.c, trial.graph);
    passed.insert(kernel);
  }
  return plan;
}

const CudnnGraph& graph_for(const AttentionCase& c) {
  // Never destroyed, since cuDNN may already be gone at exit.
  static auto* const graphs = new std::map<AttentionCase, CudnnGraph>;
  const auto known = graphs->find(c);
  return known != graphs->end() ? known->second : graphs->emplace(c, checked_graph(c)).first->second;
}

bool fallback_is_named = false;

// Describes the fallback. The caller shows the description to the user, so no later note needs to repeat it.
std::string name_fallback(const CudnnGraph& refused, DType dtype) {
  if (dtype != DType::fp32) fallback_is_named = true;
  return fmt::format("our kernel, in FP32 ({:.160})", refused.refusal.substr(0, refused.refusal.find('\n')));
}

const CudnnGraph& graph_to_run(const Tensor& qkv, const AttentionSpec& spec, bool backward) {
  const AttentionCase c = case_of(qkv.shape(), qkv.dtype(), spec, backward);
  const CudnnGraph& graph = graph_for(c);
  if (!graph.run && !fallback_is_named && c.dtype != DType::fp32 && c.batch * c.tokens > 0) {
    print_note(fmt::format("attention of length {} takes a slower route: {}", c.tokens,
                           name_fallback(graph, c.dtype)));
  }
  return graph;
}

}  // namespace

bool cudnn_attention(const Tensor& qkv, const AttentionSpec& spec, const AttentionOutputs& out) {
  if (obstacle(spec) != nullptr || reinterpret_cast<uintptr_t>(qkv.data()) % 16 != 0) return false;
  const CudnnGraph& graph = graph_to_run(qkv, spec, false);
  if (!graph.run) return false;
  const Tensor bias = bias_for(qkv, spec);
  graph.run({.qkv = qkv.data(),
             .values = out.values.data(),
             .log_weights = out.log_weights.data(),
             .bias = bias.data()});
  return true;
}

bool cudnn_attention_backward(const Tensor& qkv, const AttentionOutputs& kept, const Tensor& gradient,
                              const AttentionSpec& spec, const Tensor& out) {
  if (obstacle(spec) != nullptr ||
      (reinterpret_cast<uintptr_t>(qkv.data()) | reinterpret_cast<uintptr_t>(gradient.data())) % 16 != 0)
    return false;
  const CudnnGraph& graph = graph_to_run(qkv, spec, true);
  if (!graph.run) return false;
  const Tensor given = kernels::converted(gradient, qkv.dtype()), bias = bias_for(qkv, spec);
  graph.run({qkv.data(), kept.values.data(), kept.log_weights.data(), given.data(), out.data(), bias.data()});
  return true;
}

std::string cudnn_attention_path(const Shape& sequences, DType dtype, const AttentionSpec& spec) {
  const auto path = [&](bool backward) -> std::string {
    const CudnnGraph& graph = graph_for(case_of(sequences, dtype, spec, backward));
    return graph.run ? "cuDNN" : name_fallback(graph, dtype);
  };
  if (const char* reason = obstacle(spec)) return fmt::format("our kernel, in FP32 ({})", reason);
  return path(false) == path(true) ? path(false)
                                   : fmt::format("forward {}; backward {}", path(false), path(true));
}

}  // namespace mantissa::cuda
