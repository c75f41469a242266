#include "autograd/layer_ops.h"

#include "autograd/context_parallel.h"
#include "autograd/forward_context.h"
#include "autograd/linear_op.h"
#include "autograd/node.h"
#include "autograd/ops.h"
#include "autograd/parameter_storage.h"
#include "autograd/precision_plan.h"
#include "autograd/rounded_attention.h"
#include "autograd/vocabulary_parallel.h"
#include "kernels/attention.h"
#include "kernels/embedding.h"
#include "kernels/layout.h"

namespace mantissa {

namespace {

Var look_up(const Tensor& ids, Parameter& table, std::optional<int64_t> padding) {
  const auto backward = [ids, &table, padding](std::span<const Tensor> arrived) {
    const Tensor untouched = padding ? table.gradient().slice(*padding, 1).clone() : Tensor();
    kernels::embed_backward(arrived[0], ids, table.gradient());
    if (padding) table.gradient().slice(*padding, 1).copy_from(untouched);
    return std::vector<Tensor>();
  };
  const std::optional<PackedWeight> packed = ParameterStorage::of(table).packed();
  const DType dtype = PrecisionPlan::residual_dtype();
  const Tensor rows = packed && packed->is_one_matrix() && packed->matrix().block().rows == 1
                          ? kernels::embed(packed->matrix(), ids, dtype)
                          : kernels::embed(table.value_as(autocast_dtype()), ids, dtype);
  current_context().hooks.show_activation(table, rows);
  return record_many({"embedding", &table}, {rows}, {}, backward)[0];
}

Var attend(const Var& qkv, const Heads& heads, const AttentionOptions& options) {
  const kernels::AttentionSpec spec = attention_spec(heads, options);
  if (LinearObserver* observer = current_context().hooks.observer) observer->attention(qkv.value(), spec);
  const Precision* precision = PrecisionPlan::precision_in_force();
  if (precision != nullptr && precision->attention.rounds())
    return rounded_attention(qkv, spec, precision->attention);
  const kernels::AttentionOutputs out = kernels::attention(qkv.value(), spec);
  return record("attention", out.values, {qkv},
                [spec, input = qkv.value(), kept = kernels::kept_for_backward(out)](const Tensor& gradient) {
                  return std::vector{kernels::attention_backward(input, kept, gradient, spec)};
                });
}

}  // namespace

Var embedding(const Tensor& ids, Parameter& table, std::optional<int64_t> padding) {
  const TokenShare& share = current_context().tokens;
  // Ids of positions may be given once for all sequences.
  const Tensor whole = share.is_split() ? kernels::expand(ids, {share.batch, share.length}) : ids;
  if (ParameterStorage::of(table).split_over() != nullptr)
    return embed_by_vocabulary(share, whole, table, padding);
  return look_up(share.own(whole), table, padding);
}

kernels::AttentionSpec attention_spec(const Heads& heads, const AttentionOptions& options) {
  return {.heads = heads,
          .causal = options.causal,
          .key_mask = options.key_mask.defined() ? ne(options.key_mask, 0) : Tensor(),
          .scale = options.scale,
          .window = options.window,
          .document_starts = options.document_starts};
}

Var attention(const Var& qkv, const Heads& heads, bool causal) {
  return attention(qkv, heads, AttentionOptions{causal});
}

Var attention(const Var& qkv, const Heads& heads, const AttentionOptions& options) {
  const TokenShare share = current_context().tokens;
  if (share.context == nullptr) return attend(qkv, heads, options);
  return attend_across(share, qkv, heads,
                       [&](const Var& whole, const Heads& own) { return attend(whole, own, options); });
}

Var rope(const Var& qkv, const Heads& heads, const Tensor& cos_sin) {
  if (qkv.value().elements() == 0) return qkv;
  return record("rope", kernels::rotate(qkv.value(), heads, cos_sin, false), {qkv},
                [heads, cos_sin](const Tensor& gradient) {
                  LinearResult* earlier = LinearResult::behind_input(0);
                  const auto request = earlier != nullptr ? earlier->request() : std::nullopt;
                  if (!request) return std::vector{kernels::rotate(gradient, heads, cos_sin, true)};
                  earlier->gradient = kernels::rotate_back(gradient, heads, cos_sin, *request);
                  return std::vector{Tensor()};
                });
}

Var swiglu(const Var& gate_up) { return activate(gate_up, {.gated = true}); }

}  // namespace mantissa
