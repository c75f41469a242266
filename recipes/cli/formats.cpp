#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <cmath>

#include "autograd/precision.h"
#include "core/codec.h"
#include "core/json.h"
#include "core/named_table.h"
#include "recipes/cli/command.h"

namespace mantissa::cli {
namespace {

// The row length for which a scale per row is counted.
constexpr int64_t kTypicalRow = 4096;

// Of the element alone, before any scale.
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

struct Operand {
  const char* gemm;
  const char* tensor;
  OperandSpec spec;
};

std::array<Operand, 6> operands_of(const Recipe& recipe) {
  return {{{"forward", "input", recipe.forward.left},
           {"forward", "weight", recipe.forward.right},
           {"input_gradient", "gradient", recipe.input_gradient.left},
           {"input_gradient", "weight", recipe.input_gradient.right},
           {"weight_gradient", "gradient", recipe.weight_gradient.left},
           {"weight_gradient", "input", recipe.weight_gradient.right}}};
}

const char* rounding_of(const OperandSpec& operand) {
  return operand.rounding == Rounding::stochastic ? "stochastic" : "nearest";
}

Json to_json(const Precision& precision) {
  Json json{{"name", precision.name},
            {"compute", name_of(precision.compute)},
            {"fallback", describe(precision.fallback)},
            {"loss_scaling", precision.loss_scaling}};
  for (const auto& [gemm, tensor, spec] : operands_of(precision.recipe)) {
    json[gemm][tensor] = {{"layout", describe(spec.format)}, {"rounding", rounding_of(spec)}};
  }
  return json;
}

void print_preset(const Precision& precision) {
  fmt::print("preset {}: activations in {}, other GEMMs in {}, master weights in fp32{}\n\n", precision.name,
             precision.compute, describe(precision.fallback),
             precision.loss_scaling ? ", dynamic loss scaling" : "");
  fmt::print("{:<17}{:<10}{:<12}{}\n", "GEMM", "operand", "rounding", "format");
  for (const auto& [gemm, tensor, spec] : operands_of(precision.recipe)) {
    fmt::print("{:<17}{:<10}{:<12}{}\n", gemm, tensor, rounding_of(spec), describe(spec.format));
  }
}

void print_presets(const std::vector<Precision>& presets) {
  const auto element = [](const OperandSpec& operand) {
    return describe({.element = operand.format.element});
  };
  fmt::print("{:<14}{:<8}{:<8}{:<10}{}\n", "preset", "input", "weight", "gradient", "scaling");
  for (const Precision& preset : presets) {
    const std::string layout = describe(preset.recipe.forward.right.format);
    const size_t comma = layout.find(", ");
    const std::string scaling = comma != std::string::npos ? layout.substr(comma + 2)
                                : preset.loss_scaling      ? "dynamic loss scale"
                                                           : "none";
    fmt::print("{:<14}{:<8}{:<8}{:<10}{}\n", preset.name, element(preset.recipe.forward.left),
               element(preset.recipe.forward.right), element(preset.recipe.input_gradient.left), scaling);
  }
}

struct Arguments {
  std::string name;
  bool json = false;
};

void show(const Arguments& arguments) {
  const auto wanted = [&](std::string_view name) {
    return arguments.name.empty() || lower_case(arguments.name) == name;
  };
  std::vector<NamedFormat> formats;
  std::vector<Precision> presets;
  for (const NamedFormat& format : known_formats()) {
    if (wanted(format.name)) formats.push_back(format);
  }
  for (const std::string_view name : Precision::presets()) {
    if (wanted(name)) presets.emplace_back(name);
  }
  require(!formats.empty() || !presets.empty(),
          "unknown format or preset '{}'; the known formats are {}, and the presets {}", arguments.name,
          names_in(known_formats()), fmt::format("{}", fmt::join(Precision::presets(), ", ")));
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
  return {"formats",
          "List the number formats and the presets",
          "mantissa formats mxfp4-mxfp6",
          {flag("name", "NAME", "one format, or one preset with each operand of each GEMM", arguments->name),
           flag("--json", "print JSON", arguments->json)},
          [arguments](const World& world) {
            if (world.is_first()) show(*arguments);
          }};
}

}  // namespace mantissa::cli
