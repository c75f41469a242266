#include "models/families/rope_keys.h"

#include <array>
#include <cmath>

#include "core/named_table.h"

namespace mantissa {
namespace {

using Kind = RopeScaling::Kind;

constexpr auto kKinds = std::to_array<Named<Kind>>(
    {{"llama3", Kind::llama3}, {"linear", Kind::linear}, {"yarn", Kind::yarn}, {"longrope", Kind::longrope}});
constexpr const char* kOriginalContext = "original_max_position_embeddings";

double needed(ConfigKeys& rope, const char* name) {
  const std::optional<double> value = rope.number({name});
  require(value.has_value(), "RoPE's scaling needs {}", name);
  return *value;
}

void read_yarn(ConfigKeys& rope, RopeScaling& scaling) {
  // For these four keys, `transformers` takes 0 as absent.
  const auto nonzero = [&](const char* name, double otherwise) {
    const double value = rope.number({name}).value_or(0);
    return value != 0 ? value : otherwise;
  };
  scaling.low_frequency_factor = nonzero("beta_slow", 1);
  scaling.high_frequency_factor = nonzero("beta_fast", 32);
  const double numerator = nonzero("mscale", 0), denominator = nonzero("mscale_all_dim", 0);
  const auto gain = [&](double weight) { return 1 + 0.1 * weight * std::log(std::max(scaling.factor, 1.0)); };
  scaling.attention_factor =
      rope.number({"attention_factor"})
          .value_or(numerator != 0 && denominator != 0 ? gain(numerator) / gain(denominator) : gain(1));
  scaling.truncates = rope.flag({"truncate"}).value_or(true);
  rope.flag({"finetuned"});  // only the dynamic variant of YaRN's own code reads this
}

double usual_longrope_gain(const RopeScaling& scaling) {
  return std::sqrt(1 + std::log(std::max(scaling.factor, 1.0)) /
                           std::log(static_cast<double>(scaling.original_context)));
}

void read_longrope(ConfigKeys& rope, RopeScaling& scaling) {
  scaling.short_factors = rope.numbers("short_factor");
  scaling.long_factors = rope.numbers("long_factor");
  scaling.attention_factor = rope.number({"attention_factor"}).value_or(usual_longrope_gain(scaling));
}

RopeScaling read_scaling(ConfigKeys& rope, Kind kind, std::optional<int64_t> original_at_top,
                         int64_t context) {
  RopeScaling scaling{.kind = kind};
  scaling.original_context = original_at_top.value_or(rope.whole({kOriginalContext}).value_or(context));
  scaling.factor =
      kind == Kind::llama3 || kind == Kind::linear
          ? needed(rope, "factor")
          : rope.number({"factor"})
                .value_or(static_cast<double>(context) / static_cast<double>(scaling.original_context));
  if (kind == Kind::yarn) read_yarn(rope, scaling);
  if (kind == Kind::longrope) read_longrope(rope, scaling);
  if (kind == Kind::llama3) {
    scaling.low_frequency_factor = needed(rope, "low_freq_factor");
    scaling.high_frequency_factor = needed(rope, "high_freq_factor");
  }
  return scaling;
}

// A number that may stand at the top of the config, in RoPE's group, or in both.
double in_either(ConfigKeys& keys, ConfigKeys& rope, const char* name, double otherwise) {
  const std::optional<double> outer = keys.number({name}), inner = rope.number({name});
  require(!outer || !inner || outer == inner, "{} is both {} and, among RoPE's settings, {}; keep one", name,
          outer.value_or(0), inner.value_or(0));
  return inner.value_or(outer.value_or(otherwise));
}

}  // namespace

void read_rope(ConfigKeys& keys, const RopeDefaults& defaults, TransformerConfig& config) {
  const char* group = keys.rest().value("rope_scaling", Json()).empty() ? "rope_parameters" : "rope_scaling";
  ConfigKeys rope =
      keys.object({"rope_scaling", "rope_parameters"}, group).value_or(ConfigKeys(Json::object()));
  config.rope_theta = in_either(keys, rope, "rope_theta", defaults.theta);
  config.rotary_share = in_either(keys, rope, "partial_rotary_factor", 1);
  const std::optional<std::string> older_type = rope.text({"type"});
  std::string type = rope.text({"rope_type"}).value_or(older_type.value_or("default"));
  if (defaults.only_longrope && (type == "su" || type == "yarn")) type = "longrope";
  // This key stays among the unread ones, so that an export keeps it even if there is no scaling.
  const std::optional<int64_t> original = ConfigKeys(keys).whole({kOriginalContext});
  if (type == "default") {
    rope.only("factor", 1);
    rope.whole({kOriginalContext});
  } else {
    const auto* kind = find_named(kKinds, type);
    require(kind != nullptr, "{} of type '{:.40}' is not implemented; only default, {} are", group, type,
            names_in(kKinds));
    config.rope_scaling =
        read_scaling(rope, kind->value, original ? original : defaults.original_context, config.context);
  }
  for (const auto& [name, value] : rope.rest().items())
    require(value.is_null(), "{}.{} is not implemented", group, name);
}

Json write_rope(const TransformerConfig& config) {
  Json settings{{"rope_theta", config.rope_theta}};
  if (config.rotary_share != 1) settings["partial_rotary_factor"] = config.rotary_share;
  if (!config.rope_scaling) return settings;
  const RopeScaling& scaling = *config.rope_scaling;
  Json& rope = settings["rope_scaling"] = {{"rope_type", kKinds[static_cast<size_t>(scaling.kind)].name},
                                           {"factor", scaling.factor}};
  if (scaling.kind == Kind::linear) return settings;
  rope[kOriginalContext] = scaling.original_context;
  if (scaling.kind == Kind::llama3) {
    rope.update({{"low_freq_factor", scaling.low_frequency_factor},
                 {"high_freq_factor", scaling.high_frequency_factor}});
    return settings;
  }
  rope["attention_factor"] = scaling.attention_factor;
  if (scaling.kind == Kind::yarn) {
    rope.update({{"beta_slow", scaling.low_frequency_factor},
                 {"beta_fast", scaling.high_frequency_factor},
                 {"truncate", scaling.truncates}});
  } else {
    // `transformers` 4 takes a Phi-3 only with the type and the two lists.
    if (scaling.factor ==
            static_cast<double>(config.context) / static_cast<double>(scaling.original_context) &&
        scaling.attention_factor == usual_longrope_gain(scaling))
      rope = {{"type", "longrope"}};
    rope.update({{"short_factor", scaling.short_factors}, {"long_factor", scaling.long_factors}});
    settings[kOriginalContext] = scaling.original_context;
  }
  return settings;
}

}  // namespace mantissa
