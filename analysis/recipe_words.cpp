#include "analysis/recipe_words.h"

#include <fmt/ranges.h>

#include "core/check.h"
#include "core/text.h"

namespace mantissa::analysis {
namespace {

std::string in_words(const OperandSpec& operand) {
  const std::string format = describe(operand.format);
  return fmt::format("{}{}{}",
                     operand.quantizer ? "the quantiser " + operand.quantizer->name() + ", held in " : "",
                     format.find(',') == std::string::npos ? format : "[" + format + "]",
                     operand.rounding == Rounding::stochastic ? " with stochastic rounding" : "");
}

std::string in_words(const GemmSpec& gemm, std::string_view left, std::string_view right) {
  std::string text = gemm.left == gemm.right
                         ? fmt::format("the {} and the {} to {}", left, right, in_words(gemm.left))
                         : fmt::format("the {} to {} and the {} to {}", left, in_words(gemm.left), right,
                                       in_words(gemm.right));
  if (gemm.rotation.size > 1)
    text += fmt::format(", after a Hadamard rotation of size {}", gemm.rotation.size);
  return gemm.fast_accumulation ? text + ", and may sum them with less than FP32's accuracy" : text;
}

std::string in_words(const GemmSpec& gemm, size_t index) {
  return in_words(gemm, kOperandNames[2 * index], kOperandNames[2 * index + 1]);
}

std::string in_words(const Recipe& recipe) {
  const auto [forward, input_gradient, weight_gradient] = recipe.gemms();
  if (recipe == Recipe::of(forward.left, forward.left, forward.left))
    return fmt::format("all three GEMMs round their operands to {}.", in_words(forward.left));
  if (recipe.straight_through)
    return fmt::format(
        "forward rounds {}. Backward reuses those operands as if rounding had no effect, and rounds the "
        "gradient to {}.",
        in_words(forward, 0), in_words(input_gradient.left));
  return fmt::format(
      "forward rounds {}. The GEMM for the input's gradient rounds {}. The GEMM for the weight's gradient "
      "rounds {}.{}",
      in_words(forward, 0), in_words(input_gradient, 1), in_words(weight_gradient, 2),
      recipe.backward_from_rounded ? " Both start from the operands that forward rounded." : "");
}

void add_if(std::vector<std::string>& sentences, bool applies, std::string sentence) {
  if (applies) sentences.push_back(std::move(sentence));
}

}  // namespace

std::vector<std::string> in_words(const Precision& precision) {
  const std::string fallback = describe(precision.fallback);
  std::vector<std::string> sentences{
      fmt::format("In {}, {}",
                  precision.quantized_head ? "the linear layers and the head" : "the linear layers",
                  in_words(precision.recipe)),
      fmt::format("Other products are in {}, activations in {}, the residual stream in {} and logits in {}.",
                  fallback, precision.compute, precision.residual, precision.logits),
      precision.masters ? "Master weights are in fp32." : "There are no master weights."};
  for (const RecipeOverride& change : precision.overrides) {
    sentences.push_back(fmt::format(
        "From step {}, in {}, {}", change.from_step,
        change.layers.empty() ? "those layers" : fmt::to_string(fmt::join(change.layers, " and ")),
        in_words(change.recipe)));
  }

  add_if(sentences, precision.qat_start > 1,
         fmt::format("Quantisation starts at step {}.", precision.qat_start));
  add_if(sentences, precision.fallback_tail > 0,
         fmt::format("The last {:g}% of the linear layers stay in {}.", 100 * precision.fallback_tail,
                     fallback));
  add_if(sentences, !precision.exclude.empty(),
         fmt::format("The layers {} stay in {}.", fmt::join(precision.exclude, " and "), fallback));
  add_if(sentences, precision.loss_scaling, "The loss is scaled dynamically.");
  add_if(sentences, precision.gemm_epilogues, "GEMM epilogues apply any GELU to the unrounded sums.");
  add_if(sentences, precision.pull.strength > 0,
         fmt::format("After {:g}% of the run, each update also pulls the weights toward their rounded "
                     "values, with a strength of {:g}.",
                     100 * precision.pull.start, precision.pull.strength));
  std::ranges::move(further_fields_in_words(precision), std::back_inserter(sentences));
  return sentences;
}

std::vector<std::string> further_fields_in_words(const Precision& precision) {
  std::vector<std::string> sentences;

  add_if(sentences, precision.osci_reset.threshold > 0,
         fmt::format("After {:g}% of the run, weights that oscillate are reset every {} steps.",
                     100 * precision.osci_reset.start, precision.osci_reset.period));
  add_if(sentences, precision.fallback_blocks > 0,
         fmt::format("The model ends with {} in {}.", counted(precision.fallback_blocks, "block"),
                     describe(precision.fallback)));
  const DelayedScaling& scaling = precision.delayed_scaling;
  add_if(sentences, scaling != DelayedScaling(),
         fmt::format("Delayed scales follow the largest value of the last {}, with a margin of {}.",
                     counted(scaling.rule == DelayedScaling::Rule::max ? scaling.history : 1, "step"),
                     scaling.margin));
  for (size_t index = 0; const GemmSpec& product : precision.attention.products()) {
    add_if(sentences, product != GemmSpec(),
           fmt::format("Attention's product for the {} rounds {}.", kAttentionProductNames[index++],
                       in_words(product, "left operand", "right one")));
  }
  add_if(sentences, precision.attention.smooth_keys, "The keys' mean is subtracted first.");
  return sentences;
}

}  // namespace mantissa::analysis
