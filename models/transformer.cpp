#include "models/transformer.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <numeric>

#include "autograd/ops.h"
#include "core/check.h"
#include "kernels/embedding.h"
#include "models/blocks.h"
#include "models/family.h"
#include "models/rope_table.h"

namespace mantissa {
namespace {

Tensor position_ids(int64_t count) {
  std::vector<int32_t> ids(count);
  std::iota(ids.begin(), ids.end(), 0);
  return Tensor::from_ints({count}, ids);
}

}  // namespace

Transformer::Transformer(Module* parent, std::string_view name, const TransformerConfig& config)
    : LanguageModel(parent, name),
      token_embedding(this, "token_embedding", checked(config).vocab, config.width,
                      {kDeviation, config.padding_token, true}),
      config_(config) {
  if (family_of(config.arch).learns_positions)
    position_embedding.emplace(this, "position_embedding", config.context, config.width);
  for (int64_t layer = 0; layer < config.layers; ++layer) {
    const std::string block = fmt::format("blocks.{}", layer);
    layers_.push_back(
        config.has_experts_in(layer)
            ? blocks_with_experts_.emplace_back(make_block_with_experts(this, block, config, layer)).get()
            : &blocks.emplace_back(this, block, config, layer));
  }
  final_norm.emplace(this, "final_norm", config.width, layer_spec(config, config.layers - 1).norm);
  if (!config.is_tied()) {
    head.emplace(this, "head", config.width, config.vocab,
                 LinearOptions{.bias = false,
                               .deviation = kDeviation,
                               .coverage = Parameter::Coverage::fallback,
                               .split = Split{.of_vocabulary = true}});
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

Tensor Transformer::at_positions(const Tensor& tokens, int64_t first_position, const Tensor& positions,
                                 int64_t capacity) {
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
  return table;
}

Tensor Transformer::turns(const Tensor& tokens, const Tensor& positions) {
  return position_embedding ? Tensor() : at_positions(tokens, 0, positions, 0);
}

Transformer::Embedded Transformer::embed(const Tensor& tokens, int64_t first_position,
                                         const Tensor& positions, int64_t capacity) {
  const Tensor table = at_positions(tokens, first_position, positions, capacity);
  Var embedded = token_embedding(tokens);
  if (family_of(config_.arch).scales_embedding)
    embedded = embedded * std::sqrt(static_cast<float>(config_.width));
  if (position_embedding) embedded = embedded + (*position_embedding)(table);
  return {{dropout(embedded, config_.dropout)}, position_embedding ? Tensor() : table};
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
