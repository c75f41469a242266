#include "models/draft_heads.h"

#include <bit>

#include "autograd/ops.h"
#include "core/check.h"
#include "core/host_device.h"
#include "core/named_table.h"
#include "models/rope_table.h"

namespace mantissa {
namespace {

using StoredPart = DraftHead::StoredPart;

constexpr auto kKinds = std::to_array<Named<DraftKind>>(
    {{"medusa", DraftKind::medusa}, {"eagle", DraftKind::eagle}, {"eagle3", DraftKind::eagle3}});

LinearOptions plain(bool bias = false) { return {.bias = bias, .deviation = 0.02F}; }
LinearOptions as_output() {
  return {.bias = false, .deviation = 0.02F, .coverage = Parameter::Coverage::fallback};
}
NormOptions norm_of(const DraftConfig& config) { return {NormOptions::Kind::rms, config.block.norm_epsilon}; }

template <class Layer>
void add_parts(std::vector<StoredPart>& parts, const std::string& name, Layer& layer) {
  parts.push_back({name + ".weight", &layer.weight, 0, layer.weight.shape()[0]});
  if (layer.bias) parts.push_back({name + ".bias", &*layer.bias, 0, layer.bias->shape()[0]});
}

}  // namespace

DraftKind draft_kind_named(std::string_view name) { return row_named(kKinds, name, "`draft_head`").value; }

std::string_view name_of(DraftKind kind) { return kKinds[static_cast<size_t>(kind)].name; }

DraftConfig DraftConfig::for_model(DraftKind kind, const TransformerConfig& model) {
  const Heads heads = model.attention_heads();
  DraftConfig config{kind,
                     {.arch = Architecture::llama,
                      .layers = 1,
                      .heads = heads.queries,
                      .kv_heads = heads.keys,
                      .width = model.width,
                      .context = model.context,
                      .vocab = model.vocab,
                      .head_size = round_up(heads.size, 2),
                      .tied_head = false,
                      .norm_epsilon = model.norm_epsilon,
                      .rope_theta = model.rope_theta}};
  if (model.is_llama_family()) config.block.mlp_width = model.mlp_units();
  if (kind == DraftKind::medusa) config.depth = 5;
  if (kind != DraftKind::eagle3) return config;
  config.depth = 7;
  // The published choice repeats a layer in a model of six layers or fewer.
  const int64_t layers = model.layers;
  config.taps = layers > 6 ? std::vector<int64_t>{2, layers / 2, layers - 3}
                           : std::vector<int64_t>{layers > 3 ? 1 : 0, layers / 2, layers - 1};
  return config;
}

std::unique_ptr<DraftHead> make_draft_head(const DraftConfig& config) {
  if (config.kind == DraftKind::medusa) return std::make_unique<MedusaHead>(config);
  return std::make_unique<EagleHead>(config);
}

MedusaHead::MedusaHead(const DraftConfig& own) : DraftHead(own) {
  const int64_t width = own.block.width;
  for (int64_t head = 0; head < own.depth; ++head) {
    for (int64_t layer = 0; layer < own.medusa_layers; ++layer)
      layers_
          .emplace_back(this, fmt::format("blocks.{}.layers.{}", head, layer), width, width,
                        plain(own.has_bias))
          .weight.assign(constant(0));
    outputs_.emplace_back(this, fmt::format("lm_heads.{}", head), width, own.classes(), as_output())
        .weight.mark_as_head();
  }
}

Logits MedusaHead::logits(Var state, int64_t head) {
  for (int64_t layer = 0; layer < config.medusa_layers; ++layer)
    state = state + silu(layers_[head * config.medusa_layers + layer](state));
  return {to(state, autocast_dtype()), &outputs_[head].weight};
}

std::vector<StoredPart> MedusaHead::stored_parts() {
  std::vector<StoredPart> parts;
  for (Parameter* parameter : parameters())
    parts.push_back({parameter->name(), parameter, 0, parameter->shape()[0]});
  return parts;
}

std::vector<Parameter*> MedusaHead::output_weights() {
  std::vector<Parameter*> weights;
  weights.reserve(outputs_.size());
  for (Linear& output : outputs_) weights.push_back(&output.weight);
  return weights;
}

EagleHead::EagleHead(const DraftConfig& own)
    : DraftHead(own),
      fc_(this, "fc", (own.kind == DraftKind::eagle ? 2 : std::ssize(own.taps)) * own.block.width,
          own.block.width, plain(own.has_bias)),
      qkv_(this, "qkv", (own.kind == DraftKind::eagle ? 1 : 2) * own.block.width,
           own.block.attention_heads().columns(), plain()),
      attention_out_(this, "attention_out", own.block.attention_heads().query_columns(), own.block.width,
                     plain()),
      mlp_norm_(this, "mlp_norm", own.block.width, norm_of(own)),
      mlp_in_(this, "mlp_in", own.block.width, 2 * own.block.mlp_units(), plain()),
      mlp_out_(this, "mlp_out", own.block.mlp_units(), own.block.width, plain()) {
  if (own.has_embedding) embedding_.emplace(this, "embedding", own.block.vocab, own.block.width);
  if (own.kind == DraftKind::eagle) return;
  embedding_norm_.emplace(this, "embedding_norm", own.block.width, norm_of(own));
  state_norm_.emplace(this, "state_norm", own.block.width, norm_of(own));
  final_norm_.emplace(this, "final_norm", own.block.width, norm_of(own));
  head_.emplace(this, "head", own.block.width, own.classes(), as_output()).weight.mark_as_head();
}

Var EagleHead::embedded(LanguageModel& model, const Tensor& tokens) {
  return embedding_ ? (*embedding_)(tokens) : embedded_by(model, tokens);
}

Var EagleHead::first_state(const Var& features) {
  return to(config.kind == DraftKind::eagle ? features : fc_(features), DType::fp32);
}

Var EagleHead::next_state(const Var& embedded, const Var& state, const Tensor& turns, Attend attend) {
  Var stream = state, input;
  if (embedding_norm_ && state_norm_) {
    input = concatenate({(*embedding_norm_)(embedded), (*state_norm_)(state)}, -1);
  } else {
    stream = input = fc_(concatenate({to(embedded, state.dtype()), state}, -1));
  }
  const Heads heads = config.block.attention_heads();
  const Normed attended =
      mlp_norm_.after_adding(stream, attention_out_(attend(rope(qkv_(input), heads, turns), heads)));
  return to(attended.stream, DType::fp32) + mlp_out_(swiglu(mlp_in_(attended.normed)));
}

Logits EagleHead::logits(const Var& state, const Logits& of_model) {
  if (final_norm_ && head_) return {(*final_norm_)(state), &head_->weight};
  return {to(state, autocast_dtype()), of_model.head, of_model.cap};
}

const Tensor& EagleHead::turns(int64_t positions, Device device) {
  if (!turns_.defined() || turns_.rows() < positions || turns_.device() != device)
    turns_ = rope_table(config.block, static_cast<int64_t>(std::bit_ceil<uint64_t>(positions))).to(device);
  return turns_;
}

std::vector<StoredPart> EagleHead::stored_parts() {
  const std::string block = config.kind == DraftKind::eagle ? "layers.0." : "midlayer.";
  const Heads heads = config.block.attention_heads();
  const int64_t queries = heads.query_columns(), keys = heads.key_columns(), units = config.block.mlp_units();
  std::vector<StoredPart> parts{{block + "self_attn.q_proj.weight", &qkv_.weight, 0, queries},
                                {block + "self_attn.k_proj.weight", &qkv_.weight, queries, keys},
                                {block + "self_attn.v_proj.weight", &qkv_.weight, queries + keys, keys},
                                {block + "mlp.gate_proj.weight", &mlp_in_.weight, 0, units},
                                {block + "mlp.up_proj.weight", &mlp_in_.weight, units, units}};
  add_parts(parts, "fc", fc_);
  add_parts(parts, block + "self_attn.o_proj", attention_out_);
  add_parts(parts, block + "post_attention_layernorm", mlp_norm_);
  add_parts(parts, block + "mlp.down_proj", mlp_out_);
  if (embedding_) parts.push_back({"embed_tokens.weight", &embedding_->weight, 0, config.block.vocab});
  if (embedding_norm_) add_parts(parts, block + "input_layernorm", *embedding_norm_);
  if (state_norm_) add_parts(parts, block + "hidden_norm", *state_norm_);
  if (final_norm_) add_parts(parts, "norm", *final_norm_);
  if (head_) add_parts(parts, "lm_head", *head_);
  return parts;
}

std::vector<Parameter*> EagleHead::output_weights() {
  if (head_) return {&head_->weight};
  return {};
}

Var embedded_by(LanguageModel& model, const Tensor& tokens) {
  return embedding(tokens, *model.embeddings()[0]->parameters()[0]);
}

}  // namespace mantissa
