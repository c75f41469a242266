#include "models/transformer_config.h"

#include <algorithm>
#include <cmath>

#include "core/host_device.h"
#include "core/named_table.h"
#include "models/family.h"

namespace mantissa {
namespace {

void require_size(std::string_view setting, std::optional<int64_t> size) {
  const std::string name = with_settings(setting);
  require(size.value_or(1) >= 1, "{} must be at least 1, not {}", name, size.value_or(1));
  require(size.value_or(1) <= TransformerConfig::kMaxSize,
          "{} {} is over the limit of {}, and fits no memory", name, size.value_or(1),
          TransformerConfig::kMaxSize);
}

double matrix(int64_t rows, int64_t columns, bool bias = false) {
  return static_cast<double>(rows) * static_cast<double>(columns + (bias ? 1 : 0));
}

double norm_parameters(const TransformerConfig& config) {
  return matrix(config.width, 1, layer_spec(config, 0).norm.kind == NormOptions::Kind::layer);
}

void require_features(const TransformerConfig& config, const Family& family) {
  const auto only_if = [&](bool has_it, bool is_used, std::string_view setting) {
    require(has_it || !is_used, "{} has no {}", family.name, with_settings(setting));
  };
  const Features& has = family.features;
  only_if(has.sliding_window, config.sliding_window != 0, "`sliding_window`");
  only_if(has.chosen_sliding_layers, !config.sliding_layers.empty(), "choice of sliding layers");
  only_if(has.chosen_rope_layers, !config.rope_layers.empty(), "choice of layers with RoPE");
  only_if(has.partial_rope, config.rotary_share != 1, "partial RoPE");
  only_if(has.scalars, config.query_scalar || config.logit_cap != 0, "query scalar or logit cap");
  require(config.sliding_window >= 0, "`sliding_window` must be 0 or more, not {}", config.sliding_window);
  for (const std::vector<bool>* list : {&config.sliding_layers, &config.rope_layers, &config.experts.layers})
    require(list->empty() || std::ssize(*list) == config.layers,
            "a list of {} layers does not fit the model's {}", list->size(), config.layers);
}

}  // namespace

Architecture architecture_named(std::string_view name) {
  return static_cast<Architecture>(&row_named(families(), name, "architecture") - families().data());
}

std::string_view name_of(Architecture architecture) { return family_of(architecture).name; }

void TransformerConfig::validate() const {
  require_size("`layers`", layers);
  require_size("`heads`", heads);
  require_size("`kv_heads`", kv_heads);
  require_size("`width`", width);
  require_size("`context`", context);
  require_size("`vocab`", vocab);
  require_size("`mlp_width`", mlp_width);
  require_size("the head size", head_size);
  require(head_size || width % heads == 0, "`heads` {} does not divide `width` {}; change one of them", heads,
          width);
  require_size("the heads' total width", attention_heads().query_columns());
  require(heads % kv_heads.value_or(heads) == 0,
          "`kv_heads` {} does not divide `heads` {}; change one of them", kv_heads.value_or(heads), heads);
  require(dropout >= 0 && dropout < 1, "`dropout` must be from 0 to below 1, not {}", dropout);
  require(std::isfinite(norm_epsilon) && norm_epsilon >= 0, "the norms' epsilon is {}", norm_epsilon);
  require(padding_token.value_or(0) >= 0 && padding_token.value_or(0) < vocab,
          "pad_token_id {} is outside the vocabulary of {}", padding_token.value_or(0), vocab);
  require(experts.count >= 0 && experts.count <= ExpertsConfig::kMost,
          "`experts` must be from 0, for a dense model, to {}, not {}", ExpertsConfig::kMost, experts.count);
  require(experts.count == 0 || (experts.active >= 1 && experts.active <= experts.count),
          "`active_experts` must be from 1 to the {} `experts`, not {}", experts.count, experts.active);
  require_size("an expert's width", experts.width);
  require_features(*this, family_of(arch));
  family_of(arch).validate(*this);
}

bool TransformerConfig::has_qkv_bias() const { return layer_spec(*this, 0).qkv_bias; }

bool TransformerConfig::is_tied() const { return tied_head.value_or(family_of(arch).ties_head); }

Heads TransformerConfig::attention_heads() const {
  return {heads, kv_heads.value_or(heads), head_size.value_or(width / heads)};
}

int64_t TransformerConfig::mlp_units() const {
  return mlp_width.value_or(layer_spec(*this, 0).activation.gated ? round_up(ceil_div(8 * width, 3), 32)
                                                                  : 4 * width);
}

int64_t TransformerConfig::layers_with_experts() const {
  if (experts.count == 0) return 0;
  return experts.layers.empty() ? layers : std::ranges::count(experts.layers, true);
}

double TransformerConfig::block_parameters(bool with_experts, bool active) const {
  const LayerSpec spec = layer_spec(*this, 0);
  const Heads split = attention_heads();
  const int64_t units = with_experts ? expert_units() : mlp_units();
  const double mlp =
      matrix(spec.mlp_sections() * units, width, spec.mlp_bias) + matrix(width, units, spec.mlp_bias);
  return (spec.branch_norms ? 4 : 2) * norm_parameters(*this) +
         (spec.head_norms ? matrix(2, split.size) : 0) + matrix(split.columns(), width, spec.qkv_bias) +
         matrix(width, split.query_columns(), spec.attention_out_bias) +
         (with_experts ? matrix(experts.count, width) +
                             static_cast<double>(active ? experts.active : experts.count) * mlp
                       : mlp);
}

double TransformerConfig::parameter_count() const {
  const int64_t sparse = layers_with_experts();
  return static_cast<double>(layers - sparse) * block_parameters(false, false) +
         static_cast<double>(sparse) * block_parameters(true, false) + norm_parameters(*this) +
         matrix((is_tied() ? 1 : 2) * vocab + (family_of(arch).learns_positions ? context : 0), width);
}

}  // namespace mantissa
