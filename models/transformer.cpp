#include "models/transformer.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <numeric>
#include <utility>

#include "autograd/linear_op.h"
#include "autograd/ops.h"
#include "autograd/parameter_storage.h"
#include "core/check.h"
#include "kernels/embedding.h"
#include "models/family.h"
#include "models/rope_table.h"
#include "nn/layer_cache.h"

namespace mantissa {
namespace {

constexpr float kDeviation = 0.02F;

const TransformerConfig& checked(const TransformerConfig& config) {
  config.validate();
  require(config.layers <= TransformerConfig::kMaxLayers, "`layers` {} is over the limit of {}",
          config.layers, TransformerConfig::kMaxLayers);
  return config;
}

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

LinearLayer parameters_of(Linear& layer) { return {layer.weight, layer.bias ? &*layer.bias : nullptr}; }

// Adds the residual and normalises it for `layer`. An adapter reads the layer's input too, so with an adapter
// the normalised tensor has to be stored.
NormedInput norm_for(Linear& layer, Norm& norm, const Residual& x) {
  if (layer.adapter) {
    const Normed normed = norm.after_adding(x.stream, x.branch);
    return {normed.stream, normed.normed};
  }
  return add_and_norm_for(layer.weight, x.stream, x.branch, norm.spec());
}

Var project(Linear& layer, const LinearInput& x) {
  return layer.adapter ? layer(x.var) : linear(x, parameters_of(layer));
}

Var mlp(Linear& in, const kernels::Activation& activation, Linear& out, const LinearInput& x) {
  if (in.adapter || out.adapter) return out(activate(project(in, x), activation));
  return linear(activated_linear(x, parameters_of(in), activation), parameters_of(out));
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

Tensor position_ids(int64_t count) {
  std::vector<int32_t> ids(count);
  std::iota(ids.begin(), ids.end(), 0);
  return Tensor::from_ints({count}, ids);
}

}  // namespace

Block::Block(Module* parent, std::string_view name, const TransformerConfig& config, int64_t index)
    : Block(parent, name, config, layer_spec(checked(config), index)) {}

Block::Block(Module* parent, std::string_view name, const TransformerConfig& config, const LayerSpec& spec)
    : DecoderLayer(parent, name),
      attention_norm(this, "attention_norm", config.width, spec.norm),
      qkv(this, "qkv", config.width, config.attention_heads().columns(),
          into_branch(spec.qkv_bias, by_key_heads(config.attention_heads()))),
      attention_out(this, "attention_out", config.attention_heads().query_columns(), config.width,
                    out_of_branch(config, spec.attention_out_bias, config.attention_heads().keys)),
      mlp_norm(this, "mlp_norm", config.width, spec.norm),
      mlp_in(this, "mlp_in", config.width, spec.mlp_sections() * config.mlp_units(),
             into_branch(spec.mlp_bias,
                         {.sections = std::vector<int64_t>(spec.mlp_sections(), config.mlp_units())})),
      mlp_out(this, "mlp_out", config.mlp_units(), config.width, out_of_branch(config, spec.mlp_bias, 0)),
      config_(config),
      spec_(std::make_shared<LayerSpec>(spec)) {
  if (spec.head_norms) {
    query_norm.emplace(this, "query_norm", config.attention_heads().size, spec.norm);
    key_norm.emplace(this, "key_norm", config.attention_heads().size, spec.norm);
  }
  if (spec.branch_norms) {
    attention_out_norm.emplace(this, "attention_out_norm", config.width, spec.norm);
    mlp_out_norm.emplace(this, "mlp_out_norm", config.width, spec.norm);
  }
}

Var Block::attend(Var projected, const Tensor& cos_sin, const Sequences& sequences, LayerCache* cache) {
  const Heads all = config_.attention_heads();
  const int64_t parts = all.columns() / qkv.weight.local_shape()[0];
  const Heads heads{all.queries / parts, all.keys / parts, all.size};
  if (query_norm && key_norm)
    projected = norm_heads(projected, heads, query_norm->spec(), key_norm->spec(),
                           ParameterStorage::of(qkv.weight).split_over());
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

Residual Block::forward(const Residual& x, const Tensor& cos_sin, const Sequences& sequences,
                        LayerCache* cache) {
  const NormedInput first = norm_for(qkv, attention_norm, x);
  Var attended = attend(project(qkv, first.normed), cos_sin, sequences, cache);
  attended = through(attention_out_norm, attention_out(attended));
  const NormedInput second =
      norm_for(mlp_in, mlp_norm, {first.stream, dropout(std::exchange(attended, {}), config_.dropout)});
  const Var mixed = through(mlp_out_norm, mlp(mlp_in, spec_->activation, mlp_out, second.normed));
  return {second.stream, dropout(mixed, config_.dropout)};
}

std::vector<Projection> Block::projections() {
  const Heads heads = config_.attention_heads();
  Projection first = fed_by(qkv, attention_norm), attended = fed_by(attention_out, qkv), last{&mlp_out};
  first.score_rows = attended.first_source_row = heads.query_columns() + heads.key_columns();
  attended.head_size = heads.size;
  attended.sharing_heads = heads.queries / heads.keys;
  // A positive factor passes unchanged through a ReLU, and through the up projection of a gated MLP.
  if (spec_->activation.gated || spec_->activation.op == kernels::Unary::relu) {
    last = fed_by(mlp_out, mlp_in);
    last.first_source_row = (spec_->mlp_sections() - 1) * config_.mlp_units();
  }
  Projection third = fed_by(mlp_in, mlp_norm);
  first.source_offset = third.source_offset = spec_->norm.zero_centered_gain ? 1 : 0;
  return {first, attended, third, last};
}

Transformer::Transformer(Module* parent, std::string_view name, const TransformerConfig& config)
    : LanguageModel(parent, name),
      token_embedding(this, "token_embedding", checked(config).vocab, config.width,
                      {kDeviation, config.padding_token}),
      config_(config) {
  if (family_of(config.arch).learns_positions)
    position_embedding.emplace(this, "position_embedding", config.context, config.width);
  for (int64_t layer = 0; layer < config.layers; ++layer)
    blocks.emplace_back(this, fmt::format("blocks.{}", layer), config, layer);
  final_norm.emplace(this, "final_norm", config.width, layer_spec(config, config.layers - 1).norm);
  if (!config.is_tied()) {
    head.emplace(
        this, "head", config.width, config.vocab,
        LinearOptions{.bias = false, .deviation = kDeviation, .coverage = Parameter::Coverage::fallback});
  }
  (head ? head->weight : token_embedding.weight).mark_as_head();
}

Tensor Transformer::per_position(RopeVariant variant, int64_t first, int64_t count, Device device) {
  Tensor& table = per_position_[static_cast<size_t>(variant)];
  if (!table.defined() || table.shape()[0] < first + count || table.device() != device) {
    const int64_t length =
        std::min(2 * first + count, config_.context);  // leaves room for further generation
    table = (position_embedding ? position_ids(length) : rope_table(config_, length, variant)).to(device);
  }
  return table.slice(first, count);
}

Transformer::Embedded Transformer::embed(const Tensor& tokens, int64_t first_position,
                                         const Tensor& positions, int64_t capacity) {
  require(tokens.shape().rank() == 2 && tokens.columns() >= 1 &&
              first_position + tokens.columns() <= config_.context,
          "the transformer takes [batch, tokens], with 1 to {} tokens, not {}",
          config_.context - first_position, tokens.shape());
  require(!positions.defined() || positions.shape() == tokens.shape(),
          "tokens of shape {} cannot have positions of shape {}", tokens.shape(), positions.shape());
  const auto places = [&](RopeVariant variant) {
    if (!positions.defined()) return per_position(variant, first_position, tokens.columns(), tokens.device());
    const int64_t reach =
        capacity > 0 ? std::min(static_cast<int64_t>(std::bit_ceil<uint64_t>(capacity)), config_.context)
                     : config_.context;
    return position_embedding ? positions
                              : kernels::embed(per_position(variant, 0, reach, tokens.device()), positions);
  };
  const Family& family = family_of(config_.arch);
  Tensor table = places(rope_variant_for(config_, std::max(capacity, first_position + tokens.columns())));
  if (family.has_sliding_rope) {
    std::vector<int64_t> sizes{2};
    sizes.insert(sizes.end(), table.shape().begin(), table.shape().end());
    table = concatenate({table, places(RopeVariant::sliding)}, 0).value().reshape(Shape(sizes));
  }
  Var embedded = token_embedding(tokens);
  if (family.scales_embedding) embedded = embedded * std::sqrt(static_cast<float>(config_.width));
  if (position_embedding) embedded = embedded + (*position_embedding)(table);
  return {{dropout(embedded, config_.dropout)}, position_embedding ? Tensor() : table};
}

std::vector<DecoderLayer*> Transformer::layers() {
  std::vector<DecoderLayer*> all(blocks.size());
  std::ranges::transform(blocks, all.begin(), [](Block& block) { return &block; });
  return all;
}

Logits Transformer::logits(const Residual& x) {
  return {final_norm->after_adding(x.stream, x.branch).normed, head ? &head->weight : &token_embedding.weight,
          config_.logit_cap};
}

std::vector<Module*> Transformer::embeddings() {
  if (position_embedding) return {&token_embedding, &*position_embedding};
  return {&token_embedding};
}

std::vector<Module*> Transformer::outputs() {
  if (head) return {&*final_norm, &*head};
  return {&*final_norm, &token_embedding};
}

std::unique_ptr<LanguageModel> make_language_model(const TransformerConfig& config) {
  return std::make_unique<Transformer>(config);
}

}  // namespace mantissa
