#include "nn/transformer.h"

#include <cmath>
#include <numeric>

#include "autograd/ops.h"
#include "core/check.h"
#include "nn/rope_table.h"

namespace mantissa {
namespace {

constexpr float kDeviation = 0.02F;

const TransformerConfig& checked(const TransformerConfig& config) {
  config.validate();
  require(config.layers <= TransformerConfig::kMaxLayers, "--layers {} is over the limit of {}",
          config.layers, TransformerConfig::kMaxLayers);
  return config;
}

NormOptions norm_of(const TransformerConfig& config) {
  return {config.is_llama() ? NormOptions::Kind::rms : NormOptions::Kind::layer, config.norm_epsilon};
}

LinearOptions into_branch(const TransformerConfig& config, bool llama_bias) {
  return {.bias = !config.is_llama() || llama_bias, .deviation = kDeviation};
}

// Smaller, so that the stream's variance does not grow with the number of branches that add to it.
LinearOptions out_of_branch(const TransformerConfig& config, bool llama_bias) {
  return {.bias = !config.is_llama() || llama_bias,
          .deviation = kDeviation / std::sqrt(2 * static_cast<float>(config.layers))};
}

Tensor positions(int64_t count) {
  std::vector<int32_t> ids(count);
  std::iota(ids.begin(), ids.end(), 0);
  return Tensor::from_ints({count}, ids);
}

}  // namespace

Block::Block(Module* parent, std::string_view name, const TransformerConfig& config)
    : Module(parent, name),
      attention_norm(this, "attention_norm", checked(config).width, norm_of(config)),
      qkv(this, "qkv", config.width, config.attention_heads().columns(),
          into_branch(config, config.attention_bias)),
      attention_out(this, "attention_out", config.attention_heads().query_columns(), config.width,
                    out_of_branch(config, config.attention_bias)),
      mlp_norm(this, "mlp_norm", config.width, norm_of(config)),
      mlp_in(this, "mlp_in", config.width, (config.is_llama() ? 2 : 1) * config.hidden_width(),
             into_branch(config, config.mlp_bias)),
      mlp_out(this, "mlp_out", config.hidden_width(), config.width, out_of_branch(config, config.mlp_bias)),
      config_(config) {}

Var Block::operator()(const Var& x, const Tensor& turns) {
  const Heads heads = config_.attention_heads();
  const Normed first = attention_norm.after_adding(x, {});
  Var projected = qkv(first.normed);
  if (config_.is_llama()) projected = rope(projected, heads, turns);
  const Normed second = mlp_norm.after_adding(
      first.stream, dropout(attention_out(attention(projected, heads)), config_.dropout));
  return second.stream + dropout(mlp_out(activate(mlp_in(second.normed))), config_.dropout);
}

Var Block::activate(const Var& x) const {
  if (config_.is_llama()) return swiglu(x);
  if (config_.activation == Activation::gelu_tanh) return gelu_tanh(x);
  if (config_.activation == Activation::gelu) return gelu(x);
  return config_.activation == Activation::relu ? relu(x) : silu(x);
}

Transformer::Transformer(Module* parent, std::string_view name, const TransformerConfig& config)
    : Module(parent, name),
      token_embedding(this, "token_embedding", checked(config).vocab, config.width,
                      {kDeviation, config.padding_token}),
      config_(config) {
  if (!config.is_llama())
    position_embedding.emplace(this, "position_embedding", config.context, config.width);
  for (int64_t layer = 0; layer < config.layers; ++layer)
    blocks.emplace_back(this, fmt::format("blocks.{}", layer), config);
  final_norm.emplace(this, "final_norm", config.width, norm_of(config));
  if (!config.is_tied()) {
    head.emplace(
        this, "head", config.width, config.vocab,
        LinearOptions{.bias = false, .deviation = kDeviation, .coverage = Parameter::Coverage::fallback});
  }
}

Logits Transformer::operator()(const Tensor& tokens) {
  require(tokens.shape().rank() == 2 && tokens.columns() >= 1 && tokens.columns() <= config_.context,
          "the transformer takes [batch, tokens], with 1 to {} tokens, not {}", config_.context,
          tokens.shape());
  const int64_t length = tokens.columns();
  if (config_.is_llama() && (!turns_.defined() || turns_.rows() < length))
    turns_ = rope_table(config_, length);
  const Tensor turns = turns_.defined() ? turns_.slice(0, length) : Tensor();

  Var x = token_embedding(tokens);
  if (position_embedding) x = x + (*position_embedding)(positions(length));
  x = dropout(x, config_.dropout);
  for (Block& block : blocks) x = block(x, turns);
  return {(*final_norm)(x), head ? &head->weight : &token_embedding.weight};
}

}  // namespace mantissa
