#include "optim/options.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <numbers>

#include "core/check.h"
#include "core/named_table.h"
#include "optim/update_rule.h"

namespace mantissa {
namespace {

void require_not_negative(std::string_view setting, double value) {
  require(std::isfinite(value) && value >= 0, "{} must be a finite number from 0 up, not {}",
          with_settings(setting), value);
}

struct Decay {
  std::string_view name;
  // The share of the way from `min_lr` to the peak that is left, as `progress` runs from 0 to 1.
  double (*left)(double progress);
  bool holds_first = false;
};

constexpr auto kDecays = std::to_array<Decay>({
    {"cosine", [](double progress) { return (1 + std::cos(std::numbers::pi * progress)) / 2; }},
    {"linear", [](double progress) { return 1 - progress; }},
    {"wsd", [](double progress) { return 1 - std::sqrt(progress); }, true},
    {"constant", nullptr},
});

}  // namespace

Schedule cosine(double peak, int64_t steps, const CosineOptions& options) {
  return schedule_named("cosine", peak, steps, options);
}

Schedule schedule_named(std::string_view name, double peak, int64_t steps, const ScheduleOptions& options) {
  const Decay& decay = row_named(kDecays, name, "`schedule`");
  require(options.cooldown > 0 && options.cooldown <= 1, "`cooldown` must be above 0 and at most 1, not {}",
          options.cooldown);
  require_not_negative("`lr`", peak);
  require_not_negative("`min_lr`", options.min_lr);
  require_not_negative("`steps`", static_cast<double>(steps));
  require_not_negative("`warmup`", static_cast<double>(options.warmup));
  const int64_t held =
      decay.holds_first
          ? steps - static_cast<int64_t>(std::round(options.cooldown * static_cast<double>(steps)))
          : 0;
  return Schedule(
      [peak, steps, left = decay.left, warmup = options.warmup, first = std::max(options.warmup, held),
       last = std::min(options.min_lr, peak)](int64_t step) {
        if (step <= warmup) return peak * static_cast<double>(step) / static_cast<double>(warmup);
        if (step <= first || left == nullptr) return peak;
        if (step >= steps) return last;
        return last +
               (peak - last) * left(static_cast<double>(step - first) / static_cast<double>(steps - first));
      },
      steps);
}

void OptimizerOptions::validate() const {
  require(beta1 >= 0 && beta1 < 1, "`beta1` must be from 0 to below 1, not {}", beta1);
  require(beta2 >= 0 && beta2 < 1, "`beta2` must be from 0 to below 1, not {}", beta2);
  require(std::isnormal(static_cast<float>(epsilon)) && epsilon > 0,
          "AdamW's epsilon must be above 0, not {}", epsilon);
  require_not_negative("`weight_decay`", weight_decay);
  require_not_negative("`clip`", clip);
  require(muon_momentum >= 0 && muon_momentum < 1, "`muon_momentum` must be from 0 to below 1, not {}",
          muon_momentum);
  UpdateRule::named(rule, *this, Device::cpu);
  for (const ParameterGroup& group : groups) {
    require(!group.patterns.empty(), "a parameter group needs at least one pattern");
    require_not_negative("a parameter group's lr_scale", group.lr_scale);
    require_not_negative("a parameter group's weight_decay", group.weight_decay.value_or(0));
  }
}

void LossScaleOptions::validate() const {
  require(min > 0 && std::isfinite(max), "the loss scale's bounds must be above 0 and finite, not {} and {}",
          min, max);
  require(min <= initial && initial <= max, "`loss_scale.initial` must be from {} to {}, not {}", min, max,
          initial);
  require(growth_interval >= 1, "`loss_scale.growth_interval` must be at least 1, not {}", growth_interval);
}

}  // namespace mantissa
