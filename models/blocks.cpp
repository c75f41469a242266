#include "models/blocks.h"

#include <cmath>
#include <utility>

#include "autograd/forward_context.h"
#include "autograd/ops.h"
#include "autograd/parameter_storage.h"
#include "core/check.h"
#include "models/family.h"
#include "nn/experts.h"
#include "nn/layer_cache.h"
#include "nn/mlp.h"

namespace mantissa {
namespace {

LinearOptions into_branch(bool bias, Split split) {
  return {.bias = bias, .deviation = kDeviation, .split = std::move(split)};
}

// A branch's output layer starts smaller, so that the residual stream's variance does not grow with depth.
LinearOptions out_of_branch(const TransformerConfig& config, bool bias, int64_t heads) {
  return {.bias = bias,
          .deviation = kDeviation / std::sqrt(2 * static_cast<float>(config.layers)),
          .split = Split{Split::Along::inputs, heads}};
}

// Tensor parallelism splits `qkv` so that a key-value head stays on the same rank as its query heads.
Split by_key_heads(const Heads& heads) {
  return {.heads = heads.keys, .sections = {heads.query_columns(), heads.key_columns(), heads.key_columns()}};
}

template <class Source>
Projection fed_by(Linear& layer, Source& source) {
  return {&layer, &source.weight, source.bias ? &*source.bias : nullptr};
}

LinearOptions into_mlp(const LayerSpec& spec, int64_t units) {
  return into_branch(spec.mlp_bias, {.sections = std::vector<int64_t>(spec.mlp_sections(), units)});
}

// A positive factor passes unchanged through a ReLU, and through the up projection of a gated MLP.
Projection out_of_mlp(Linear& in, const LayerSpec& spec, Linear& out) {
  if (!spec.activation.gated && spec.activation.op != kernels::Unary::relu) return {&out};
  Projection projection = fed_by(out, in);
  projection.first_source_row = (spec.mlp_sections() - 1) * out.weight.shape()[1];
  return projection;
}

// Adds the residual and normalises it for `layer`. An adapter reads the layer's input too, so with an adapter
// the normalised tensor has to be stored.
NormedInput norm_for(Linear& layer, Norm& norm, const Residual& x) {
  if (layer.adapter) {
    const Normed normed = norm.after_adding(x.stream, x.branch);
    return {normed.stream, normed.normed};
  }
  return add_and_norm_for(layer.weight, x.stream, x.branch, norm.spec());
}

// RoPE on as many of each head's leading channels as the table has.
Var rope_on_leading(const Var& qkv, const Heads& heads, const Tensor& cos_sin) {
  const Heads turned{heads.queries, heads.keys, cos_sin.columns()};
  if (turned.size == heads.size) return rope(qkv, heads, cos_sin);
  const Var by_head = reshape(qkv, {qkv.value().elements() / heads.size, heads.size});
  const Var leading = slice(by_head, 1, 0, turned.size);
  const Var rotated = rope(reshape(leading, qkv.shape().with(-1, turned.columns())), turned, cos_sin);
  return reshape(
      concatenate(
          {reshape(rotated, leading.shape()), slice(by_head, 1, turned.size, heads.size - turned.size)}, 1),
      qkv.shape());
}

Var with_rounded_kv(const Var& qkv, const Heads& heads, const KvRounding& rounding) {
  const auto rounded = [&](int64_t first, float scale) {
    const Var exact = to(slice(qkv, -1, first, heads.key_columns()), DType::fp32);
    return to(fake_quantize(exact / scale, {.element = rounding.element}) * scale, qkv.dtype());
  };
  const int64_t queries = heads.query_columns();
  return concatenate({slice(qkv, -1, 0, queries), rounded(queries, rounding.key_scale),
                      rounded(queries + heads.key_columns(), rounding.value_scale)},
                     -1);
}

Var through(std::optional<Norm>& norm, const Var& x) { return norm ? (*norm)(x) : x; }

class BlockWithExperts final : public AttentionBlock {
 public:
  BlockWithExperts(Module* parent, std::string_view name, const TransformerConfig& config, int64_t index)
      : AttentionBlock(parent, name, config, index),
        mixture_(this, "experts",
                 {config.experts.count, config.experts.active, config.experts.normalizes, config.width,
                  config.expert_units(), spec().activation, into_mlp(spec(), config.expert_units()),
                  out_of_branch(config, spec().mlp_bias, 0)}) {
    add_optional_norms();
  }

  // The router and all experts read the same norm, so no factor of one expert's can be folded into that.
  std::vector<Projection> projections() override {
    std::vector<Projection> all = AttentionBlock::projections();
    for (Experts::Expert& expert : mixture_.experts)
      all.insert(all.end(), {{&expert.mlp_in}, out_of_mlp(expert.mlp_in, spec(), expert.mlp_out)});
    return all;
  }

 private:
  Residual feed_forward(Residual x) override {
    const Normed normed = mlp_norm.after_adding(x.stream, std::exchange(x.branch, {}));
    return {normed.stream, mixture_(normed.normed)};
  }

  Experts mixture_;
};

}  // namespace

const TransformerConfig& checked(const TransformerConfig& config) {
  config.validate();
  require(config.layers <= TransformerConfig::kMaxLayers, "`layers` {} is over the limit of {}",
          config.layers, TransformerConfig::kMaxLayers);
  return config;
}

AttentionBlock::AttentionBlock(Module* parent, std::string_view name, const TransformerConfig& config,
                               int64_t index)
    : AttentionBlock(parent, name, config, layer_spec(checked(config), index)) {}

AttentionBlock::AttentionBlock(Module* parent, std::string_view name, const TransformerConfig& config,
                               const LayerSpec& spec)
    : DecoderLayer(parent, name),
      attention_norm(this, "attention_norm", config.width, spec.norm),
      qkv(this, "qkv", config.width, config.attention_heads().columns(),
          into_branch(spec.qkv_bias, by_key_heads(config.attention_heads()))),
      attention_out(this, "attention_out", config.attention_heads().query_columns(), config.width,
                    out_of_branch(config, spec.attention_out_bias, config.attention_heads().keys)),
      mlp_norm(this, "mlp_norm", config.width, spec.norm),
      config_(config),
      spec_(std::make_shared<LayerSpec>(spec)) {}

void AttentionBlock::add_optional_norms() {
  if (spec_->head_norms) {
    query_norm.emplace(this, "query_norm", config_.attention_heads().size, spec_->norm);
    key_norm.emplace(this, "key_norm", config_.attention_heads().size, spec_->norm);
  }
  if (spec_->branch_norms) {
    attention_out_norm.emplace(this, "attention_out_norm", config_.width, spec_->norm);
    mlp_out_norm.emplace(this, "mlp_out_norm", config_.width, spec_->norm);
  }
}

Var AttentionBlock::attend(Var projected, const Tensor& cos_sin, const Sequences& sequences,
                           LayerCache* cache) {
  const Heads all = config_.attention_heads();
  const int64_t parts = all.columns() / qkv.weight.local_shape()[0];
  const Heads heads{all.queries / parts, all.keys / parts, all.size};
  // Under sequence parallelism, the engine sums the ranks' gradients of all gains.
  const bool sums_gains = current_context().tokens.sequence == nullptr;
  if (query_norm && key_norm)
    projected = norm_heads(projected, heads, query_norm->spec(), key_norm->spec(),
                           sums_gains ? ParameterStorage::of(qkv.weight).split_over() : nullptr);
  if (spec_->rope) {
    const Tensor own = family_of(config_.arch).has_sliding_rope
                           ? cos_sin.slice(spec_->sliding_rope ? 1 : 0, 1).reshape(cos_sin.shape().without(0))
                           : cos_sin;
    projected = rope_on_leading(projected, heads, own);
  }
  if (kv_rounding) projected = with_rounded_kv(projected, heads, *kv_rounding);
  AttentionOptions options = spec_->attention;
  options.document_starts = sequences.document_starts;
  return cache != nullptr ? cache->attend(projected.value(), heads, options)
                          : attention(projected, heads, options);
}

Residual AttentionBlock::forward(const Residual& x, const Tensor& cos_sin, const Sequences& sequences,
                                 LayerCache* cache) {
  const NormedInput first = norm_for(qkv, attention_norm, x);
  Var attended = attend(project(qkv, first.normed), cos_sin, sequences, cache);
  attended = through(attention_out_norm, attention_out(attended));
  attended = dropout(attended, config_.dropout);
  const Residual second = feed_forward({first.stream, std::exchange(attended, {})});
  return {second.stream, dropout(through(mlp_out_norm, second.branch), config_.dropout)};
}

std::vector<Projection> AttentionBlock::projections() {
  const Heads heads = config_.attention_heads();
  Projection first = fed_by(qkv, attention_norm), attended = fed_by(attention_out, qkv);
  first.score_rows = attended.first_source_row = heads.query_columns() + heads.key_columns();
  first.source_offset = spec_->norm.zero_centered_gain ? 1 : 0;
  attended.head_size = heads.size;
  attended.sharing_heads = heads.queries / heads.keys;
  return {first, attended};
}

Block::Block(Module* parent, std::string_view name, const TransformerConfig& config, int64_t index)
    : AttentionBlock(parent, name, config, index),
      mlp_in(this, "mlp_in", config.width, spec().mlp_sections() * config.mlp_units(),
             into_mlp(spec(), config.mlp_units())),
      mlp_out(this, "mlp_out", config.mlp_units(), config.width, out_of_branch(config, spec().mlp_bias, 0)) {
  add_optional_norms();
}

Residual Block::feed_forward(Residual x) {
  const NormedInput normed = norm_for(mlp_in, mlp_norm, std::exchange(x, {}));
  return {normed.stream, mlp(mlp_in, spec().activation, mlp_out, normed.normed)};
}

std::vector<Projection> Block::projections() {
  std::vector<Projection> all = AttentionBlock::projections();
  all.push_back(fed_by(mlp_in, mlp_norm));
  all.back().source_offset = all[0].source_offset;
  all.push_back(out_of_mlp(mlp_in, spec(), mlp_out));
  return all;
}

std::unique_ptr<DecoderLayer> make_block_with_experts(Module* parent, std::string_view name,
                                                      const TransformerConfig& config, int64_t index) {
  return std::make_unique<BlockWithExperts>(parent, name, config, index);
}

}  // namespace mantissa
