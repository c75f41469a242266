#include "models/language_model.h"

#include <algorithm>
#include <array>
#include <utility>

#include "autograd/forward_context.h"
#include "autograd/ops.h"
#include "autograd/precision_plan.h"
#include "autograd/recompute.h"
#include "core/check.h"

namespace mantissa {

Logits LanguageModel::forward(const Tensor& tokens, const Sequences& sequences, KvCache* cache) {
  require(cache == nullptr || !is_recording(),
          "there is no gradient through a key-value cache; use it under NoGrad");
  const TokenShare share = TokenShare::for_model_of(*parameters()[0], tokens.shape());
  const TokenScope scope(share);
  const std::vector<DecoderLayer*> blocks = layers();
  const auto own_rows = [&](const Tensor& table) {
    return table.defined() ? share.at_positions(table, -2) : table;
  };
  std::optional<Tensor> cos_sin;
  Logits result;
  const auto run = [&](size_t index, std::vector<Var> values) -> std::vector<Var> {
    Residual x;
    if (index == 0) {
      Embedded start = embed(tokens, cache != nullptr ? cache->length() : 0, sequences.positions,
                             cache != nullptr ? cache->capacity() : 0);
      x = std::move(start.x);
      cos_sin = own_rows(start.turns);
    } else {
      x = {std::exchange(values[0], {}), std::exchange(values[1], {})};
    }
    if (index == blocks.size()) {
      result = logits(x);
      return {};
    }
    if (!cos_sin) cos_sin = own_rows(turns(tokens, sequences.positions));
    DecoderLayer* layer = blocks[index];
    x = cache != nullptr ? layer->forward(x, *cos_sin, sequences, &cache->layer(index))
                         : recomputable([layer, x, table = *cos_sin, sequences, share] {
                             const TokenScope again(share);
                             return layer->forward(x, table, sequences, nullptr);
                           });
    // One tensor travels instead of two.
    if (ends_stage(index) && x.branch.defined())
      return {to(x.stream + x.branch, PrecisionPlan::residual_dtype()), Var()};
    return {x.stream, x.branch};
  };
  through_layers(blocks.size() + 1, {}, run);
  return result;
}

std::vector<double> LanguageModel::layer_costs(const TransformerConfig& config) {
  const std::array of_block{config.block_parameters(false, true), config.block_parameters(true, true)};
  std::vector<double> costs(config.layers);
  for (int64_t layer = 0; layer < config.layers; ++layer)
    costs[layer] = of_block[config.has_experts_in(layer) ? 1 : 0];
  costs.push_back(static_cast<double>(config.vocab) * static_cast<double>(config.width));
  return costs;
}

std::vector<Pipelined::Layer> LanguageModel::pipeline_layers() {
  std::vector<Layer> all;
  for (DecoderLayer* block : layers()) all.push_back({{block}});
  std::ranges::copy(embeddings(), std::back_inserter(all[0].modules));
  all.push_back({outputs()});
  for (size_t index = 0; const double cost : layer_costs(config())) all[index++].cost = cost;
  return all;
}

}  // namespace mantissa
