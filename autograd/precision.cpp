// The table of presets. A new preset is one row.

#include "autograd/precision.h"

#include <array>

#include <algorithm>
#include "core/named_table.h"

namespace mantissa {
namespace {

struct Preset {
  std::string_view name;
  DType compute;
  std::string_view fallback;
  std::string_view input, weight, gradient;
  TensorScale tensor_scale = TensorScale::none;
  ScaleRule scale_rule = ScaleRule::floor;
  bool loss_scaling = false;
};

using enum DType;

constexpr auto kPresets = std::to_array<Preset>({
    {"fp32", fp32, "fp32", "fp32", "fp32", "fp32"},
    {"tf32", fp32, "tf32", "tf32", "tf32", "tf32"},
    {"bf16", bf16, "bf16", "bf16", "bf16", "bf16"},
    {"fp16", fp16, "fp16", "fp16", "fp16", "fp16", TensorScale::none, ScaleRule::floor, true},
    {"fp8-delayed", bf16, "bf16", "e4m3", "e4m3", "e5m2", TensorScale::delayed},
    {"mxfp8", bf16, "bf16", "mxfp8-e4m3", "mxfp8-e4m3", "mxfp8-e4m3", TensorScale::none, ScaleRule::ceil},
    {"mxfp6", bf16, "bf16", "mxfp6-e3m2", "mxfp6-e3m2", "mxfp6-e3m2"},
    {"mxfp4-mxfp6", bf16, "bf16", "mxfp6-e3m2", "mxfp4", "mxfp6-e3m2"},
});

}  // namespace

Recipe Recipe::of(const OperandSpec& input, const OperandSpec& weight, const OperandSpec& gradient) {
  return {{input, weight}, {gradient, weight}, {gradient, input}};
}

Precision::Precision(std::string_view preset) {
  const Preset& row = row_named(kPresets, preset, "precision");
  const auto operand = [&](std::string_view format_name) {
    QuantSpec format = format_named(format_name);
    if (row.tensor_scale != TensorScale::none) format.tensor_scale = row.tensor_scale;
    return OperandSpec{format};
  };
  name = row.name;
  compute = row.compute;
  recipe = Recipe::of(operand(row.input), operand(row.weight), operand(row.gradient));
  fallback = format_named(row.fallback);
  loss_scaling = row.loss_scaling;
  set_scale_rule(row.scale_rule);
}

std::vector<std::string_view> Precision::presets() {
  std::vector<std::string_view> names(kPresets.size());
  std::ranges::transform(kPresets, names.begin(), &Preset::name);
  return names;
}

void Precision::set_scale_rule(ScaleRule rule) {
  for (GemmSpec* gemm : {&recipe.forward, &recipe.input_gradient, &recipe.weight_gradient}) {
    for (QuantSpec* format : {&gemm->left.format, &gemm->right.format}) {
      if (format->block_scale == BlockScale::e8m0) format->scale_rule = rule;
    }
  }
}

}  // namespace mantissa
