#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "core/quant_spec.h"

namespace mantissa {

// How one operand of a GEMM is rounded. Its blocks run along the axis that the GEMM sums over.
struct OperandSpec {
  QuantSpec format{};
  Rounding rounding = Rounding::nearest_even;

  bool operator==(const OperandSpec&) const = default;
};

struct GemmSpec {
  OperandSpec left{};
  OperandSpec right{};

  bool operator==(const GemmSpec&) const = default;
};

// The three GEMMs of a linear layer with input X, weight W and output gradient G.
struct Recipe {
  GemmSpec forward{};          // X · Wᵀ
  GemmSpec input_gradient{};   // G · W
  GemmSpec weight_gradient{};  // Gᵀ · X

  // Each of the three tensors has one format, in both GEMMs that read it.
  static Recipe of(const OperandSpec& input, const OperandSpec& weight, const OperandSpec& gradient);

  bool operator==(const Recipe&) const = default;
};

// Everything that decides a run's rounding. Start from a preset, and change what you like.
struct Precision {
  Precision() : Precision("bf16") {}
  // In any letter case; throws with the list of known ones.
  explicit Precision(std::string_view preset);

  static std::vector<std::string_view> presets();

  // Applies to every operand with E8M0 scales.
  void set_scale_rule(ScaleRule rule);

  std::string name;
  DType compute = DType::fp32;  // of activations, and of the copy of the weights that is quantised
  Recipe recipe;                // for `Linear` layers
  QuantSpec fallback;           // for every other matrix product, such as a language model's head
  bool loss_scaling = false;
  // Shell patterns for the names of layers that take the fallback after all: "blocks.0.*".
  std::vector<std::string> exclude;
};

}  // namespace mantissa
