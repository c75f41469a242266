#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <cmath>

#include "analysis/recipe_words.h"
#include "cli/train_config.h"
#include "core/codec.h"
#include "core/json.h"
#include "core/named_table.h"
#include "kernels/gemm.h"
#include "precision/precision.h"
#include "workflows/idle_settings.h"
#include "workflows/precision_choice.h"

namespace mantissa::cli {
namespace {

// The row length assumed when a rowwise scale is counted in the bits per value.
constexpr int64_t kTypicalRow = 4096;

// The range and precision of an element format, before any scale.
struct Limits {
  double max;
  double min_positive;
  double min_normal;
  double epsilon;  // the step from 1 to the next value; for a codebook, the widest step
};

Limits limits_of(const ElementFormat& element) {
  const double max = max_value(element);
  if (element.kind == ElementFormat::Kind::minifloat) {
    return {max, decode(element, 1), std::ldexp(1, min_exponent(element)),
            std::ldexp(1, -element.mantissa_bits)};
  }
  if (element.kind == ElementFormat::Kind::integer)
    return {max, decode(element, 1), decode(element, 1), decode(element, 1)};
  double widest = 0;
  for (size_t i = 1; i < element.codebook.size(); ++i)
    widest = std::max<double>(widest, element.codebook[i] - element.codebook[i - 1]);
  const double smallest = *std::ranges::upper_bound(element.codebook, 0.0F);
  return {max, smallest, smallest, widest};
}

Json to_json(const NamedFormat& format) {
  const Limits limits = limits_of(format.spec.element);
  return {{"name", format.name},
          {"bits", format.spec.element.bits},
          {"bits_per_value", format.spec.bits_per_value(kTypicalRow)},
          {"max", limits.max},
          {"min_normal", limits.min_normal},
          {"min_positive", limits.min_positive},
          {"epsilon", limits.epsilon},
          {"layout", describe(format.spec)}};
}

void print_formats(std::span<const NamedFormat> formats) {
  fmt::print("{:<12}{:>5}{:>11}{:>13}{:>13}{:>13}  {}\n", "format", "bits", "per value", "max", "smallest",
             "epsilon", "layout");
  for (const auto& [name, spec] : formats) {
    const Limits limits = limits_of(spec.element);
    fmt::print("{:<12}{:>5}{:>11.4g}{:>13.6g}{:>13.6g}{:>13.6g}  {}\n", name, spec.element.bits,
               spec.bits_per_value(kTypicalRow), limits.max, limits.min_positive, limits.epsilon,
               describe(spec));
  }
}

std::array<OperandSpec, kOperandNames.size()> operands_of(const Recipe& recipe) {
  const auto [forward, input_gradient, weight_gradient] = recipe.gemms();
  return {forward.left,         forward.right,        input_gradient.left,
          input_gradient.right, weight_gradient.left, weight_gradient.right};
}

const char* rounding_of(const OperandSpec& operand) {
  return operand.rounding == Rounding::stochastic ? "stochastic" : "nearest";
}

Json to_json(const OperandSpec& spec) {
  return {{"layout", describe(spec.format)}, {"rounding", rounding_of(spec)}};
}

Json to_json(const Recipe& recipe) {
  Json json{{"straight_through", recipe.straight_through},
            {"backward_from_rounded", recipe.backward_from_rounded}};
  for (size_t index = 0; const OperandSpec& spec : operands_of(recipe)) {
    Json& gemm = json[std::string(kGemmNames[index / 2])];
    const Rotation rotation = recipe.gemms()[index / 2].rotation;
    gemm.update({{"rotation", rotation.size},
                 {"fresh_signs", rotation.fresh_signs},
                 {"fast_accumulation", recipe.gemms()[index / 2].fast_accumulation}});
    gemm[std::string(kOperandNames[index++])] = to_json(spec);
  }
  return json;
}

Json to_json(const AttentionRecipe& attention) {
  if (!attention.rounds()) return {};
  Json json{{"smooth_keys", attention.smooth_keys}};
  for (size_t index = 0; const GemmSpec& product : attention.products()) {
    json[std::string(kAttentionProductNames[index++])] = {{"left", to_json(product.left)},
                                                          {"right", to_json(product.right)},
                                                          {"rotation", product.rotation.size},
                                                          {"fresh_signs", product.rotation.fresh_signs}};
  }
  return json;
}

Json to_json(const Precision& precision) {
  const OsciReset& reset = precision.osci_reset;
  const DelayedScaling& scaling = precision.delayed_scaling;
  Json json = to_json(precision.recipe);
  json.update({{"name", precision.name},
               {"compute", name_of(precision.compute)},
               {"fallback", describe(precision.fallback)},
               {"fallback_tail", precision.fallback_tail},
               {"loss_scaling", precision.loss_scaling},
               {"masters", precision.masters},
               {"logits", name_of(precision.logits)},
               {"residual", name_of(precision.residual)},
               {"quantized_head", precision.quantized_head},
               {"gemm_epilogues", precision.gemm_epilogues},
               {"pull",
                {{"strength", precision.pull.strength},
                 {"start", precision.pull.start},
                 {"power", precision.pull.power}}},
               {"fallback_blocks", precision.fallback_blocks},
               {"osci_reset",
                {{"threshold", reset.threshold},
                 {"start", reset.start},
                 {"period", reset.period},
                 {"window", reset.window}}},
               {"delayed_scaling",
                {{"history", scaling.history},
                 {"margin", scaling.margin},
                 {"rule", scaling.rule == DelayedScaling::Rule::max ? "max" : "most-recent"}}},
               {"attention", to_json(precision.attention)},
               {"overrides", Json::array()}});
  for (const RecipeOverride& change : precision.overrides)
    json["overrides"]
        .emplace_back(to_json(change.recipe))
        .update({{"layers", change.layers}, {"from_step", change.from_step}});
  return json;
}

void print_recipe(const Recipe& recipe) {
  if (recipe.straight_through)
    fmt::print(
        "straight through: backward reads the forward GEMM's operands, rounded as an export rounds them\n");
  if (recipe.backward_from_rounded)
    fmt::print("backward starts from the input and weight that forward rounded\n");
  fmt::print("{:<17}{:<10}{:<12}{}\n", "GEMM", "operand", "rounding", "format");
  for (size_t index = 0; const OperandSpec& spec : operands_of(recipe)) {
    const auto [size, fresh] = recipe.gemms()[index / 2].rotation;
    fmt::print("{:<17}{:<10}{:<12}{}{}\n", kGemmNames[index / 2], kOperandNames[index], rounding_of(spec),
               describe(spec.format),
               size > 1 ? fmt::format("; rotated by {} with {} signs", size, fresh ? "fresh" : "fixed") : "");
    ++index;
  }
  for (size_t index = 0; index < kGemmNames.size(); ++index) {
    const GemmSpec gemm = recipe.gemms()[index];
    if (gemm.fast_accumulation && kernels::accumulate_fast(gemm.left.format, gemm.right.format))
      fmt::print("{} has fast accumulation\n", kGemmNames[index]);
  }
}

void print_preset(const Precision& precision) {
  fmt::print("preset {}: activations in {}, other GEMMs in {}, {}{}\n", precision.name, precision.compute,
             describe(precision.fallback), precision.masters ? "master weights in fp32" : "no master weights",
             precision.loss_scaling ? ", dynamic loss scaling" : "");
  fmt::print("logits in {}, the residual stream in {}{}{}\n", precision.logits, precision.residual,
             precision.quantized_head ? ", the head rounded as the linear layers are" : "",
             precision.gemm_epilogues ? ", GELU and biases' gradients in the GEMMs' epilogues" : "");
  if (precision.fallback_tail > 0)
    fmt::print("the last {:g}% of the linear layers stay in {}\n", 100 * precision.fallback_tail,
               describe(precision.fallback));
  if (precision.pull.strength > 0)
    fmt::print("after {:g}% of the steps, masters are pulled to their rounded values with strength {:g}\n",
               100 * precision.pull.start, precision.pull.strength);
  for (const std::string& sentence : analysis::further_fields_in_words(precision))
    fmt::print("{}\n", sentence);
  fmt::print("\n");
  print_recipe(precision.recipe);
  for (const RecipeOverride& change : precision.overrides) {
    fmt::print("\nfrom step {}, in {}{}:\n", change.from_step, change.layers.empty() ? "all layers" : "",
               fmt::join(change.layers, " "));
    print_recipe(change.recipe);
  }
}

void print_presets(const std::vector<Precision>& presets) {
  const auto element = [](const OperandSpec& operand) {
    return describe({.element = operand.format.element});
  };
  fmt::print("{:<19}{:<8}{:<8}{:<10}{}\n", "preset", "input", "weight", "gradient", "scaling");
  for (const Precision& preset : presets) {
    const std::string layout = describe(preset.recipe.forward.right.format);
    const size_t comma = layout.find(", ");
    const std::string scaling = comma != std::string::npos ? layout.substr(comma + 2)
                                : preset.loss_scaling      ? "dynamic loss scale"
                                                           : "none";
    fmt::print("{:<17} {:<8}{:<8}{:<10}{}\n", preset.name, element(preset.recipe.forward.left),
               element(preset.recipe.forward.right), element(preset.recipe.input_gradient.left), scaling);
  }
}

struct Arguments {
  std::string name;
  std::string config_file;
  bool json = false;
};

void show(const Arguments& arguments) {
  const auto wanted = [&](std::string_view name) {
    return arguments.name.empty() || lower_case(arguments.name) == lower_case(name);
  };
  std::vector<NamedFormat> formats;
  std::vector<Precision> presets;
  for (const NamedFormat& format : known_formats()) {
    if (wanted(format.name)) formats.push_back(format);
  }
  for (const std::string_view name : Precision::presets()) {
    if (wanted(name)) presets.emplace_back(name);
  }
  for (const Precision& own : recipes_in(ConfigFile(arguments.config_file, {}).config())) {
    if (wanted(own.name)) presets.push_back(own);
  }
  const std::string name = lower_case(arguments.name);
  try {
    if (formats.empty() && presets.empty()) formats.push_back({name, format_named(arguments.name)});
  } catch (const Error& unknown) {
    fail("{}. Nor is it one of the presets: {}", unknown.what(),
         fmt::to_string(fmt::join(Precision::presets(), ", ")));
  }
  if (arguments.json) {
    Json json{{"formats", Json::array()}, {"presets", Json::array()}};
    for (const NamedFormat& format : formats) json["formats"].push_back(to_json(format));
    for (const Precision& preset : presets) json["presets"].push_back(to_json(preset));
    return fmt::print("{}\n", to_text(json));
  }
  if (!formats.empty()) print_formats(formats);
  if (!formats.empty() && !presets.empty()) fmt::print("\n");
  if (!presets.empty()) arguments.name.empty() ? print_presets(presets) : print_preset(presets[0]);
}

}  // namespace

Command formats_command() {
  const auto arguments = std::make_shared<Arguments>();
  return {
      "formats",
      "List the number formats and the presets",
      "mantissa formats mxfp4-mxfp6",
      {flag("name", "NAME", "one format, or one preset with each operand of each GEMM", arguments->name),
       flag("--config", "FILE", "a training config, whose recipes count as presets", arguments->config_file),
       flag("--json", "print JSON", arguments->json)},
      [arguments](const World& world) {
        if (world.is_first()) show(*arguments);
      }};
}

}  // namespace mantissa::cli
