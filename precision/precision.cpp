// The table of presets. A new preset is one row.

#include "precision/precision.h"

#include <algorithm>
#include <optional>

#include "core/named_table.h"

namespace mantissa {
namespace {

// Which operands are rounded stochastically.
enum class Noisy : uint8_t { none, gradients, backward };

struct Preset {
  std::string_view name;
  DType compute = DType::bf16;
  std::string_view fallback = "bf16";
  std::string_view input, weight, gradient;
  TensorScale tensor_scale = TensorScale::none;
  ScaleRule scale_rule = ScaleRule::floor;
  BlockShape block{}, weight_block = block;  // set only to override the formats' own block shapes
  Noisy noisy = Noisy::none;
  std::array<Rotation, 3> rotations{};
  bool loss_scaling = false;
  double fallback_tail = 0;
  GridPull pull{};
  bool straight_through = false;
  ZeroPoint input_zero_point = ZeroPoint::none;
  DType logits = DType::fp32, residual = DType::fp32;
  bool quantized_head = false, gemm_epilogues = false;
  bool fast_forward_sums = false;
  std::optional<ScaleRule> backward_scale_rule{};
  bool backward_from_rounded = false;
};

using enum DType;
using enum ScaleRule;

constexpr auto kPresets = std::to_array<Preset>({
    {.name = "fp32",
     .compute = fp32,
     .fallback = "fp32",
     .input = "fp32",
     .weight = "fp32",
     .gradient = "fp32"},
    {.name = "tf32",
     .compute = fp32,
     .fallback = "tf32",
     .input = "tf32",
     .weight = "tf32",
     .gradient = "tf32"},
    {.name = "bf16", .input = "bf16", .weight = "bf16", .gradient = "bf16"},
    {.name = "bf16-fast",
     .input = "bf16",
     .weight = "bf16",
     .gradient = "bf16",
     .logits = bf16,
     .residual = bf16,
     .gemm_epilogues = true},
    {.name = "fp16",
     .compute = fp16,
     .fallback = "fp16",
     .input = "fp16",
     .weight = "fp16",
     .gradient = "fp16",
     .loss_scaling = true},
    {.name = "fp8-delayed",
     .input = "e4m3",
     .weight = "e4m3",
     .gradient = "e5m2",
     .tensor_scale = TensorScale::delayed},
    {.name = "fp8-fast",
     .input = "e4m3",
     .weight = "e4m3",
     .gradient = "e5m2",
     .tensor_scale = TensorScale::delayed,
     .logits = bf16,
     .residual = bf16,
     .quantized_head = true,
     .fast_forward_sums = true},
    {.name = "fp8-current",
     .input = "e4m3",
     .weight = "e4m3",
     .gradient = "e5m2",
     .tensor_scale = TensorScale::current},
    {.name = "fp8-rowwise",
     .input = "mxfp8-e4m3",
     .weight = "mxfp8-e4m3",
     .gradient = "mxfp8-e4m3",
     .scale_rule = ceil,
     .block = {1, BlockShape::kWholeAxis}},
    {.name = "fp8-block",
     .input = "mxfp8-e4m3",
     .weight = "mxfp8-e4m3",
     .gradient = "mxfp8-e4m3",
     .scale_rule = ceil,
     .block = {1, 128},
     .weight_block = {128, 128}},
    {.name = "mxfp8",
     .input = "mxfp8-e4m3",
     .weight = "mxfp8-e4m3",
     .gradient = "mxfp8-e4m3",
     .scale_rule = ceil},
    {.name = "mxint8", .input = "mxint8", .weight = "mxint8", .gradient = "mxint8"},
    {.name = "mxfp6", .input = "mxfp6-e3m2", .weight = "mxfp6-e3m2", .gradient = "mxfp6-e3m2"},
    {.name = "mxfp4-mxfp6", .input = "mxfp6-e3m2", .weight = "mxfp4", .gradient = "mxfp6-e3m2"},
    {.name = "mxfp4-mxfp6-plus",
     .input = "mxfp6-e2m3",
     .weight = "mxfp4",
     .gradient = "mxfp6-e2m3",
     .scale_rule = nearest,
     .pull = {.strength = 200, .start = 0.9}},
    {.name = "mxfp4-mxfp6-plus2",
     .input = "mxfp6-e2m3",
     .weight = "mxfp4",
     .gradient = "mxfp6-e2m3",
     .scale_rule = nearest,
     .pull = {.strength = 60, .start = 0.85, .power = 3},
     .backward_from_rounded = true},
    {.name = "mxfp4",
     .input = "mxfp4",
     .weight = "mxfp4",
     .gradient = "mxfp4",
     .scale_rule = nearest,
     .noisy = Noisy::backward,
     .rotations = {{{32}, {32, true}, {32, true}}}},
    {.name = "nvfp4",
     .input = "nvfp4",
     .weight = "nvfp4",
     .gradient = "nvfp4",
     .weight_block = {16, 16},
     .noisy = Noisy::gradients,
     .rotations = {{{}, {}, {16}}},
     .fallback_tail = 0.15},
    {.name = "quartet2",
     .input = "nvfp4",
     .weight = "nvfp4",
     .gradient = "nvfp4",
     .scale_rule = four_over_six,
     .rotations = {{{}, {128, true}, {128, true}}},
     .backward_scale_rule = ms_eden,
     .backward_from_rounded = true},
    {.name = "nvfp4-plus",
     .input = "nvfp4",
     .weight = "nvfp4",
     .gradient = "nvfp4",
     .scale_rule = search,
     .rotations = {{{}, {128, true}, {128, true}}},
     .fallback_tail = 0.15,
     .pull = {.strength = 200, .start = 0.9},
     .backward_scale_rule = ms_eden,
     .backward_from_rounded = true},
    {.name = "qat-int4", .input = "bf16", .weight = "int4", .gradient = "bf16", .straight_through = true},
    {.name = "qat-int8", .input = "bf16", .weight = "int8", .gradient = "bf16", .straight_through = true},
    {.name = "qat-w4a8",
     .input = "int8",
     .weight = "int4",
     .gradient = "bf16",
     .straight_through = true,
     .input_zero_point = ZeroPoint::whole},
    {.name = "qat-mxfp4", .input = "bf16", .weight = "mxfp4", .gradient = "bf16", .straight_through = true},
    {.name = "qat-nvfp4", .input = "bf16", .weight = "nvfp4", .gradient = "bf16", .straight_through = true},
});

// Stochastic rounding is meant to be unbiased, and clipping would bias it, so E8M0 scales round up.
void make_stochastic(OperandSpec& operand) {
  operand.rounding = Rounding::stochastic;
  if (operand.format.block_scale == BlockScale::e8m0) operand.format.scale_rule = ceil;
}

Recipe recipe_of(const Preset& row) {
  const auto operand = [&](std::string_view format_name, BlockShape block) {
    QuantSpec format = format_named(format_name);
    if (row.tensor_scale != TensorScale::none) format.tensor_scale = row.tensor_scale;
    if (block != BlockShape{}) format.block = block;
    format.scale_rule = row.scale_rule;
    return OperandSpec{format};
  };
  Recipe recipe = Recipe::of(operand(row.input, row.block), operand(row.weight, row.weight_block),
                             operand(row.gradient, row.block));
  recipe.straight_through = row.straight_through;
  recipe.backward_from_rounded = row.backward_from_rounded;
  recipe.forward.fast_accumulation = row.fast_forward_sums;
  recipe.forward.left.format.zero_point = recipe.weight_gradient.right.format.zero_point =
      row.input_zero_point;
  for (GemmSpec* gemm : {&recipe.input_gradient, &recipe.weight_gradient}) {
    if (row.backward_scale_rule)
      gemm->left.format.scale_rule = gemm->right.format.scale_rule = *row.backward_scale_rule;
    if (row.noisy != Noisy::none) make_stochastic(gemm->left);
    if (row.noisy == Noisy::backward) make_stochastic(gemm->right);
  }
  for (size_t gemm = 0; gemm < row.rotations.size(); ++gemm)
    recipe.gemms()[gemm]->rotation = row.rotations[gemm];
  return recipe;
}

void set_rule(Recipe& recipe, ScaleRule rule) {
  for (GemmSpec* gemm : recipe.gemms()) {
    for (QuantSpec* format : {&gemm->left.format, &gemm->right.format}) {
      if (format->block_scale == BlockScale::e8m0 && format->block.columns == 32) format->scale_rule = rule;
    }
  }
}

void set_group(Recipe& recipe, int64_t size) {
  for (OperandSpec* weight : {&recipe.forward.right, &recipe.input_gradient.right})
    weight->format = weight->format.with_group_size(size);
}

Recipe as_exported(const Recipe& recipe) {
  if (!recipe.straight_through) return {};
  const auto kept = [](const OperandSpec& operand) {
    return operand.format.element.packed() ? operand : OperandSpec();
  };
  Recipe exported = Recipe::of(kept(recipe.forward.left), kept(recipe.forward.right), {});
  exported.straight_through = true;
  return exported;
}

}  // namespace

Recipe Recipe::of(const OperandSpec& input, const OperandSpec& weight, const OperandSpec& gradient) {
  return {{input, weight}, {gradient, weight}, {gradient, input}};
}

bool Recipe::has_quantizer() const {
  return std::ranges::any_of(
      gemms(), [](const GemmSpec& gemm) { return gemm.left.quantizer || gemm.right.quantizer; });
}

bool Precision::has_quantizer() const {
  return recipe.has_quantizer() ||
         std::ranges::any_of(overrides, &Recipe::has_quantizer, &RecipeOverride::recipe);
}

Precision::Precision(std::string_view preset) {
  const Preset& row = row_named(kPresets, preset, "precision");
  name = row.name;
  compute = row.compute;
  recipe = recipe_of(row);
  fallback = format_named(row.fallback);
  loss_scaling = row.loss_scaling;
  pull = row.pull;

  fallback_tail = row.fallback_tail;
  logits = row.logits;
  residual = row.residual;
  quantized_head = row.quantized_head;
  gemm_epilogues = row.gemm_epilogues;
}

std::vector<std::string_view> Precision::presets() {
  std::vector<std::string_view> names(kPresets.size());
  std::ranges::transform(kPresets, names.begin(), &Preset::name);
  return names;
}

void Precision::set_scale_rule(ScaleRule rule) {
  set_rule(recipe, rule);
  for (RecipeOverride& change : overrides) set_rule(change.recipe, rule);
}

void Precision::set_group_size(int64_t size) {
  set_group(recipe, size);
  for (RecipeOverride& change : overrides) set_group(change.recipe, size);
}

bool Precision::is_qat() const {
  return recipe.straight_through || std::ranges::any_of(overrides, [](const RecipeOverride& change) {
           return change.recipe.straight_through;
         });
}

Precision Precision::at_end() const {
  Precision last = *this;
  last.qat_start = 1;
  for (RecipeOverride& change : last.overrides) change.from_step = 1;
  if (!is_qat()) return last;
  last.recipe = as_exported(recipe);
  last.delayed_scaling = {};
  last.attention = {};
  for (RecipeOverride& change : last.overrides) change.recipe = as_exported(change.recipe);
  return last.in_fp32();
}

Precision Precision::in_fp32() const {
  Precision wide = *this;
  wide.compute = wide.logits = wide.residual = fp32;
  wide.fallback = {};
  wide.masters = true;
  wide.pull = {};
  wide.osci_reset = {};
  return wide;
}

}  // namespace mantissa
