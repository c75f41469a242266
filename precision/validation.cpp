// Refuses a precision whose fields are out of range or contradict each other.

#include <algorithm>
#include <cmath>

#include "core/check.h"
#include "core/fitted_scales.h"
#include "kernels/hadamard.h"
#include "precision/precision.h"

namespace mantissa {
namespace {

using enum DType;

void validate_straight_through(const Recipe& recipe) {
  require(!recipe.backward_from_rounded,
          "straight_through reuses forward's operands as they are, so it takes no backward_from_rounded");
  require(!recipe.has_quantizer(),
          "straight_through takes no Quantizer, since an export could not store its values");
  require(
      recipe.forward.left == recipe.weight_gradient.right &&
          recipe.forward.right == recipe.input_gradient.right,
      "with straight_through, backward reads the forward operands; set 'input' and 'weight' for both GEMMs");
  for (const OperandSpec& operand : {recipe.forward.left, recipe.forward.right}) {
    require(operand.rounding == Rounding::nearest_even && operand.format.tensor_scale != TensorScale::delayed,
            "straight_through rounds as an export does: to nearest, and without delayed scales");
  }
  require(std::ranges::all_of(recipe.gemms(), [](const GemmSpec& gemm) { return gemm.rotation.size == 1; }),
          "straight_through takes no rotation");
}

void validate_gemm(const GemmSpec& gemm) {
  for (const OperandSpec& operand : {gemm.left, gemm.right}) {
    operand.format.validate();
    require(!is_fitted(operand.format.scale_rule) || operand.rounding == Rounding::nearest_even,
            "the scale rule {} needs nearest rounding, not stochastic", name_of(operand.format.scale_rule));
  }
  const auto [size, fresh_signs] = gemm.rotation;
  kernels::Hadamard{size}.validate();
  require(size > 1 || !fresh_signs, "fresh_signs needs a rotation");
  require(!gemm.has_eden() || (fresh_signs && size >= kFittedBlock),
          "ms-eden is unbiased only after a rotation of {} or more with fresh_signs", kFittedBlock);
}

void validate_recipe(const Recipe& recipe) {
  if (recipe.straight_through) validate_straight_through(recipe);
  const std::array summed_over_rows{recipe.input_gradient.right, recipe.weight_gradient.left,
                                    recipe.weight_gradient.right};
  require(std::ranges::all_of(
              summed_over_rows,
              [](const OperandSpec& operand) { return operand.format.zero_point == ZeroPoint::none; }) ||
              (recipe.straight_through && recipe.weight_gradient.left.format.zero_point == ZeroPoint::none),
          "a zero point is for the forward GEMM's operands");
  std::ranges::for_each(recipe.gemms(), validate_gemm);
  require(!recipe.forward.has_eden(),
          "ms-eden is for the backward GEMMs; set its scale_rule in input_gradient or weight_gradient");
  require(!recipe.backward_from_rounded || recipe.forward.rotation.size == 1,
          "backward_from_rounded takes no rotation in the forward GEMM");
}

void validate_attention(const AttentionRecipe& attention) {
  require(attention.rounds() || !attention.smooth_keys,
          "smooth_keys needs a format for one of attention's products");
  for (const GemmSpec& product : attention.products()) {
    validate_gemm(product);
    for (const OperandSpec& operand : {product.left, product.right}) {
      const QuantSpec& format = operand.format;
      require(!operand.quantizer && format.tensor_scale != TensorScale::delayed &&
                  format.zero_point == ZeroPoint::none && format.scale_rule != ScaleRule::ms_eden,
              "attention's products take no delayed scale, zero point, ms-eden or quantiser of your own");
    }
  }
}

void validate_settling(const GridPull& pull, const OsciReset& reset, bool has_grid) {
  require(pull.strength >= 0 && std::isfinite(pull.strength) && pull.start >= 0 && pull.start < 1,
          "a pull needs a strength from 0 up and a start from 0 to below 1, not {} and {}", pull.strength,
          pull.start);
  require(pull.power >= 0 && std::isfinite(pull.power), "a pull's power must be from 0 up, not {}",
          pull.power);
  require(reset.threshold >= 0 && std::isfinite(reset.threshold) && reset.start >= 0 && reset.start < 1,
          "osci_reset needs a threshold from 0 up and a start from 0 to below 1, not {} and {}",
          reset.threshold, reset.start);
  require(reset.window >= 1 && reset.window < reset.period,
          "osci_reset needs a window of at least 1 step and a longer period, not {} and {}", reset.window,
          reset.period);
  constexpr std::string_view kGrid =
      "forward weights of 8 bits or fewer, rounded to nearest and without fresh signs";
  require(has_grid || pull.strength == 0, "a pull needs {}; set its strength to 0", kGrid);
  require(has_grid || reset.threshold == 0, "osci_reset needs {}; set its threshold to 0", kGrid);
}

void validate_scaling(const DelayedScaling& scaling, bool is_used) {
  require(scaling.history >= 1 && scaling.history <= DelayedScaling::kMaxHistory,
          "delayed_scaling's history must be from 1 to {}, not {}", DelayedScaling::kMaxHistory,
          scaling.history);
  require(scaling.margin >= 0 && scaling.margin <= 16,
          "delayed_scaling's margin must be from 0 to 16, not {}", scaling.margin);
  require(is_used || scaling == DelayedScaling(),
          "delayed_scaling needs an operand with a delayed tensor_scale");
}

bool has_delayed_scale(const Recipe& recipe) {
  return std::ranges::any_of(recipe.gemms(), [](const GemmSpec& gemm) {
    return gemm.left.format.tensor_scale == TensorScale::delayed ||
           gemm.right.format.tensor_scale == TensorScale::delayed;
  });
}

}  // namespace

bool GridPull::suits(const Recipe& recipe) {
  const auto& [format, rounding, quantizer] = recipe.forward.right;
  return (quantizer || format.element.packed()) && rounding == Rounding::nearest_even &&
         !recipe.forward.rotation.fresh_signs;
}

void Precision::validate() const {
  require(qat_start >= 1, "`qat_start` counts steps from 1, not {}", qat_start);
  require(is_floating(compute), "the compute dtype {} is not floating-point", compute);
  for (const auto& [field, dtype] : {std::pair("logits", logits), std::pair("residual", residual)}) {
    require(dtype == fp32 || dtype == compute,
            "{} is {}, but must be fp32 or the dtype of the activations, which are in {}", field, dtype,
            compute);
  }
  require(!quantized_head || !is_qat(),
          "an export leaves the head unrounded, so straight_through takes no quantized_head");
  require(!fallback.element.packed(), "the fallback format needs 16 bits or more");
  require(masters || compute != fp32,
          "without masters the weights need 16 bits, but the activations are fp32");
  require(fallback_tail >= 0 && fallback_tail <= 1, "fallback_tail must be from 0 to 1, not {}",
          fallback_tail);
  require(fallback_blocks >= 0, "fallback_blocks must be from 0 up, not {}", fallback_blocks);
  require(fallback_blocks == 0 || fallback_tail == 0,
          "fallback_blocks and fallback_tail both set the tail; keep one of them");
  validate_recipe(recipe);
  bool has_grid = GridPull::suits(recipe), delays = has_delayed_scale(recipe);
  for (const RecipeOverride& change : overrides) {
    require(change.from_step >= 1, "an override's from_step counts from 1, not {}", change.from_step);
    validate_recipe(change.recipe);
    has_grid = has_grid || GridPull::suits(change.recipe);
    delays = delays || has_delayed_scale(change.recipe);
  }
  validate_settling(pull, osci_reset, has_grid);
  validate_scaling(delayed_scaling, delays);
  validate_attention(attention);
}

}  // namespace mantissa
