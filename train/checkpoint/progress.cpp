#include "train/checkpoint/progress.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <map>
#include <set>

#include "core/check.h"
#include "core/checksum.h"
#include "core/named_table.h"

namespace mantissa {
namespace {

// Checkpoints store a hash of this text, so the spelling must never change.
std::string spelling_of(const OperandSpec& operand) {
  const auto& [element, block, block_scale, rule, tensor_scale, zero_point, reach] = operand.format;
  const std::string affine = zero_point == ZeroPoint::none && reach == 1
                                 ? ""
                                 : fmt::format("z{}r{}", static_cast<int>(zero_point), reach);
  const std::string own = operand.quantizer ? fmt::format("({})", operand.quantizer->name()) : "";
  return own + affine +
         fmt::format("{}:e{}m{}:{}x{}:{}{}{}{}{}{}", element.bits, element.exponent_bits,
                     element.mantissa_bits, block.rows, block.columns, static_cast<int>(element.kind),
                     static_cast<int>(element.specials), static_cast<int>(block_scale),
                     static_cast<int>(rule), static_cast<int>(tensor_scale),
                     static_cast<int>(operand.rounding));
}

std::string spelling_of(const GemmSpec& gemm) {
  std::string text = fmt::format(" {}*{}", spelling_of(gemm.left), spelling_of(gemm.right));
  if (gemm.rotation.size > 1) text += fmt::format("@{}{}", gemm.rotation.size, gemm.rotation.fresh_signs);
  return gemm.fast_accumulation ? text + " fast" : text;
}

std::string spelling_of(const Recipe& recipe) {
  std::string text;
  for (const GemmSpec& gemm : recipe.gemms()) text += spelling_of(gemm);
  if (recipe.backward_from_rounded) text += " from rounded";
  return recipe.straight_through ? text + " straight through" : text;
}

RunSettings precision_settings(const Precision& precision) {
  std::string recipe =
      fmt::format("{} {} {}{}", precision.compute, precision.loss_scaling,
                  spelling_of(OperandSpec{precision.fallback}), spelling_of(precision.recipe));
  if (!precision.masters) recipe += " no masters";
  if (precision.pull.strength > 0)
    recipe += fmt::format(" pull {} {}", precision.pull.strength, precision.pull.start);
  if (precision.pull.strength > 0 && precision.pull.power != GridPull().power)
    recipe += fmt::format(" power {}", precision.pull.power);
  if (const auto [threshold, start, period, window] = precision.osci_reset; threshold > 0)
    recipe += fmt::format(" reset {} {} {} {}", threshold, start, period, window);
  if (const DelayedScaling& scaling = precision.delayed_scaling; scaling != DelayedScaling())
    recipe +=
        fmt::format(" delayed {} {} {}", scaling.history, scaling.margin, static_cast<int>(scaling.rule));
  if (precision.attention.rounds()) {
    recipe += fmt::format(" attention {}", precision.attention.smooth_keys);
    for (const GemmSpec& product : precision.attention.products()) recipe += spelling_of(product);
  }
  if (precision.fallback_blocks > 0) recipe += fmt::format(" tail blocks {}", precision.fallback_blocks);
  if (precision.qat_start > 1) recipe += fmt::format(" qat from {}", precision.qat_start);
  if (precision.fallback_tail > 0) recipe += fmt::format(" tail {}", precision.fallback_tail);
  if (precision.logits != DType::fp32) recipe += fmt::format(" logits {}", precision.logits);
  if (precision.residual != DType::fp32) recipe += fmt::format(" residual {}", precision.residual);
  if (precision.quantized_head) recipe += " head";
  if (precision.gemm_epilogues) recipe += " epilogue";
  for (const RecipeOverride& change : precision.overrides)
    recipe += fmt::format(" [{}] {}{}", fmt::join(change.layers, " "), change.from_step,
                          spelling_of(change.recipe));
  const std::set<std::string> excluded(precision.exclude.begin(), precision.exclude.end());
  return {{"--precision", precision.name},
          {"--exclude", fmt::format("[{}]", fmt::join(excluded, " "))},
          {"the recipe's logits", std::string(name_of(precision.logits))},
          {"the recipe's residual", std::string(name_of(precision.residual))},
          {"the recipe's quantized_head", fmt::format("{}", precision.quantized_head)},
          {"the recipe's gemm_epilogues", fmt::format("{}", precision.gemm_epilogues)},
          {"the recipe of --precision and --scale-rule", fmt::format("{:016x}", Checksum::of(recipe))}};
}

void store_scales(const ScaleTable& table, Manifest& manifest) {
  const std::vector<float> history = table.history().to_floats();
  const std::vector<float> multipliers = table.multipliers().to_floats();
  for (size_t entry = 0; entry < multipliers.size(); ++entry) {
    Manifest::DelayedScale& scale = *manifest.add_scales();
    scale.set_name(table.names()[entry]);
    scale.set_multiplier(multipliers[entry]);
    const auto first = history.begin() + static_cast<int64_t>(entry) * table.history().columns();
    scale.mutable_history()->Add(first, first + table.history().columns());
  }
  manifest.set_scale_commits(table.commits());
}

void restore_scales(ScaleTable& table, const Manifest& manifest) {
  std::map<std::string, const Manifest::DelayedScale*> stored;
  for (const Manifest::DelayedScale& scale : manifest.scales()) stored[scale.name()] = &scale;
  std::vector<float> history;
  std::vector<float> multipliers;
  for (const std::string& name : table.names()) {
    require(stored.contains(name) && stored[name]->history_size() == table.history().columns(),
            "the checkpoint lacks the scale of {}", name);
    history.insert(history.end(), stored[name]->history().begin(), stored[name]->history().end());
    multipliers.push_back(stored[name]->multiplier());
  }
  table.history().copy_from(Tensor::from_floats(table.history().shape(), history));
  table.multipliers().copy_from(Tensor::from_floats(table.multipliers().shape(), multipliers));
  table.set_commits(manifest.scale_commits());
}

}  // namespace

RunSettings with_engine_settings(RunSettings settings, const EngineOptions& options) {
  const auto add = [&](const char* name, auto value) {
    settings.emplace_back(name, fmt::format("{}", value));
  };
  for (const auto& setting : precision_settings(options.precision)) settings.push_back(setting);
  add("--seed", options.seed);
  add("--optimizer", lower_case(options.optimizer.rule));
  add("--optimizer-state", options.optimizer.state == OptimizerState::lean ? "lean" : "fp32");
  add("--muon-momentum", options.optimizer.muon_momentum);
  add("--z-loss", options.z_loss);
  add("--balance-loss", options.balance_loss);
  add("--beta1", options.optimizer.beta1);
  add("--beta2", options.optimizer.beta2);
  add("AdamW's epsilon", options.optimizer.epsilon);
  add("--weight-decay", options.optimizer.weight_decay);
  std::string groups;
  for (const ParameterGroup& group : options.optimizer.groups) {
    groups +=
        fmt::format("({}: {}, lr_scale {}{})", fmt::join(group.patterns, " "), group.rule, group.lr_scale,
                    group.weight_decay ? fmt::format(", weight_decay {}", *group.weight_decay) : "");
  }
  add("the list of parameter groups", "[" + groups + "]");
  add("--clip", options.optimizer.clip);
  add("--keep-zeros", options.keep_zeros);
  if (options.precision.loss_scaling) add("--loss-scale-interval", options.loss_scale.growth_interval);
  return settings;
}

RunSettings settings_of(const Manifest& manifest) {
  RunSettings settings;
  for (const Manifest::Setting& setting : manifest.settings())
    settings.emplace_back(setting.name(), setting.value());
  return with_implied_settings(std::move(settings));
}

RunSettings with_implied_settings(RunSettings stored) {
  const RunSettings implied{{"--optimizer", "adamw"},      {"--optimizer-state", "fp32"},
                            {"--schedule", "cosine"},      {"--z-loss", "0"},
                            {"--teacher", "not given"},    {"--sliding-window", "0"},
                            {"--draft-head", "not given"}, {"--experts", "0"},
                            {"--balance-loss", "0.01"}};
  for (const auto& setting : implied) {
    if (std::ranges::count(stored, setting.first, &RunSettings::value_type::first) == 0)
      stored.push_back(setting);
  }
  return stored;
}

std::vector<std::string> changed_settings(const RunSettings& before, const RunSettings& now) {
  std::vector<std::string> changes;
  for (const auto& [name, value] : now) {
    const auto stored = std::ranges::find(before, name, &RunSettings::value_type::first);
    if (stored != before.end() && stored->second != value)
      changes.push_back(describe_change(name, stored->second, value));
  }
  return changes;
}

void store_progress(Trainer& trainer, const RunSettings& settings, Manifest& manifest) {
  manifest.set_steps(trainer.steps);
  manifest.set_samples(trainer.samples);
  for (const auto& [name, value] : settings) {
    Manifest::Setting& setting = *manifest.add_settings();
    setting.set_name(name);
    setting.set_value(value);
  }
  const kernels::StepState state = trainer.control.read_state();
  Manifest::Optimizer& optimizer = *manifest.mutable_optimizer();
  optimizer.set_loss_scale(state.loss_scale);
  optimizer.set_clean_steps(state.clean_steps);
  optimizer.set_skips_in_a_row(state.skips_in_a_row);
  optimizer.set_updates(state.updates);
  optimizer.set_skipped_steps(state.skipped_steps);
  store_scales(trainer.plan.scales(), manifest);
}

void restore_progress(Trainer& trainer, const Manifest& manifest) {
  const Manifest::Optimizer& stored = manifest.optimizer();
  kernels::StepState state{.loss_scale = trainer.control.initial_loss_scale(),
                           .updates = stored.updates(),
                           .skipped_steps = stored.skipped_steps()};
  trainer.plan.scales().reset();
  if (changed_settings(settings_of(manifest), precision_settings(trainer.options.precision)).empty()) {
    state.loss_scale = stored.loss_scale();
    state.clean_steps = stored.clean_steps();
    state.skips_in_a_row = stored.skips_in_a_row();
    restore_scales(trainer.plan.scales(), manifest);
  }
  trainer.control.set_state(state);
  trainer.continue_from(manifest.steps(), manifest.samples());
}

}  // namespace mantissa
