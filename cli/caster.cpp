#include "cli/caster.h"

#include "core/named_table.h"
#include "kernels/quantize.h"

namespace mantissa::cli {

Caster::Caster(const CastSettings& settings) : seed_(settings.seed.value_or(1)) {
  require(!settings.format.empty(), "name a --format; the known ones are {}", names_in(known_formats()));
  spec_ = format_named(settings.format);
  if (!settings.scale_rule.empty()) spec_.scale_rule = scale_rule_named(settings.scale_rule);
  require(settings.group_size.value_or(1) >= 1, "--group-size must be at least 1, not {}",
          settings.group_size.value_or(1));
  if (settings.group_size) spec_ = spec_.with_group_size(*settings.group_size);
  spec_.validate();
  const std::string rounding = lower_case(settings.rounding);
  require(rounding == "nearest" || rounding == "stochastic",
          "unknown --rounding '{}'; the known ones are nearest, stochastic", settings.rounding);
  rounding_ = rounding == "nearest" ? Rounding::nearest_even : Rounding::stochastic;

  if (!settings.scale_rule.empty() && spec_.block_scale != BlockScale::e8m0 && !is_fitted(spec_.scale_rule))
    notes_.emplace_back("--scale-rule has no effect, because this is not an MX format");
  if (settings.group_size && spec_.block_scale != BlockScale::fp32)
    notes_.emplace_back("--group-size has no effect, because this format has no FP32 scales by group");
  if (settings.seed && rounding_ != Rounding::stochastic && spec_.scale_rule != ScaleRule::ms_eden)
    notes_.emplace_back("--seed has no effect, because --rounding is not stochastic");
}

bool Caster::has_scales() const {
  return spec_ != QuantSpec{.element = spec_.element, .scale_rule = spec_.scale_rule};
}

QuantizedTensor Caster::operator()(const Tensor& values, std::string_view name) const {
  return kernels::quantize(values, spec_,
                           {.rounding = rounding_, .noise = {RandomStream::named(seed_, name)}});
}

}  // namespace mantissa::cli
