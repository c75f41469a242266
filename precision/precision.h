#pragma once

#include <array>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "core/quant_spec.h"
#include "precision/quantizer.h"

namespace mantissa {

// How one operand of a GEMM is rounded. Its blocks run along the axis that the GEMM sums over.
struct OperandSpec {
  QuantSpec format{};
  Rounding rounding = Rounding::nearest_even;
  // An optional rounding rule of your own. It runs after any rotation, and `format` then only stores its
  // results.
  std::shared_ptr<const Quantizer> quantizer{};

  bool operator==(const OperandSpec&) const = default;
};

// A random Hadamard transform. Before quantisation, both operands are multiplied along the summed axis by the
// same Hadamard matrix with some signs flipped. That spreads each outlier over `size` values, and cancels in
// the product.
struct Rotation {
  int size = 1;              // a power of two up to 128; 1 means no rotation
  bool fresh_signs = false;  // new signs for each layer and step, instead of Transformer Engine's fixed ones

  bool operator==(const Rotation&) const = default;
};

struct GemmSpec {
  OperandSpec left{};
  OperandSpec right{};
  Rotation rotation{};
  // If both operands are FP8 with no block scales, lets the accumulator keep as few as 13 mantissa bits.
  bool fast_accumulation = false;

  bool has_eden() const {
    return left.format.scale_rule == ScaleRule::ms_eden || right.format.scale_rule == ScaleRule::ms_eden;
  }

  bool operator==(const GemmSpec&) const = default;
};

// The three GEMMs of a linear layer with input X, weight W and output gradient G.
struct Recipe {
  GemmSpec forward{};          // X · Wᵀ
  GemmSpec input_gradient{};   // G · W
  GemmSpec weight_gradient{};  // Gᵀ · X
  // Quantisation-aware training (QAT). The weight is quantised from its FP32 master, as in an export.
  // Backward reuses the forward GEMM's quantised operands, and treats the derivative of rounding as 1.
  bool straight_through = false;
  // Backward quantises the input and the weight again from the values that the forward GEMM multiplied, and
  // not from the unrounded ones.
  bool backward_from_rounded = false;

  // A recipe in which each of the three tensors has the same format in both GEMMs that read it.
  static Recipe of(const OperandSpec& input, const OperandSpec& weight, const OperandSpec& gradient);

  std::array<GemmSpec*, 3> gemms() { return {&forward, &input_gradient, &weight_gradient}; }
  std::array<GemmSpec, 3> gemms() const { return {forward, input_gradient, weight_gradient}; }

  bool has_quantizer() const;

  bool operator==(const Recipe&) const = default;
};

constexpr std::array<std::string_view, 3> kGemmNames{"forward", "input_gradient", "weight_gradient"};
// The left and the right operand of each GEMM in `kGemmNames`.
constexpr std::array<std::string_view, 6> kOperandNames{"input",  "weight",   "gradient",
                                                        "weight", "gradient", "input"};

// Replaces the recipe in some layers, or from some step on.
struct RecipeOverride {
  // Shell patterns for layer names, such as "blocks.0.*". Empty means all layers but those of the fallback's
  // tail.
  std::vector<std::string> layers{};
  int64_t from_step = 1;
  Recipe recipe{};
};

// Late in a run, each update also moves every master weight toward its quantised value in the forward GEMM.
// Weights then stop flipping between two codes, and other weights can compensate for their rounding errors.
// The fraction of the distance moved is strength × learning rate × ramp^power, where the ramp rises from 0 at
// `start` to 1 at the schedule's last step. This is CAGE (Tabesh and others, 2025), whose own constants are
// 10, 0.8 and 1.
struct GridPull {
  double strength = 0;
  double start = 0.9;  // as a fraction of the schedule's steps
  double power = 2;

  // Whether the recipe's forward weights have a grid that stays in place: they need 8 bits or fewer or a
  // quantiser, rounding to nearest, and no fresh signs.
  static bool suits(const Recipe& recipe);
};

// OsciReset (Chen and others, TetraJet-v2, 2025). From `start` on, it watches the first `window` steps of
// each `period`. A weight whose rounded value travelled more than `threshold` times as far as its master is
// oscillating, and its master is set to the rounded value. It needs a recipe that `GridPull::suits`.
struct OsciReset {
  double threshold = 0;  // 0 turns it off; the published value is 8
  double start = 0.64;   // as a fraction of the schedule's steps
  int64_t period = 200;
  int64_t window = 50;
};

// How delayed tensor scales follow from earlier steps, as in Transformer Engine.
struct DelayedScaling {
  enum class Rule : uint8_t { max, most_recent };
  static constexpr int64_t kMaxHistory = 65536;

  int64_t history = 1024;  // the steps whose amax is kept
  int margin = 0;          // leaves room for values up to 2^margin times that amax
  Rule rule = Rule::max;

  bool operator==(const DelayedScaling&) const = default;
};

// Formats for the products inside attention, each made for one head of one sequence. The softmax stays in
// FP32. With the defaults, attention takes the fused kernels, which round nothing but their result.
struct AttentionRecipe {
  // With Q, K and V, the scores S, the probabilities P and the result O:
  GemmSpec scores{};                // Q · Kᵀ
  GemmSpec output{};                // P · V
  GemmSpec value_gradient{};        // Pᵀ · dO
  GemmSpec probability_gradient{};  // dO · Vᵀ
  GemmSpec query_gradient{};        // dS · K
  GemmSpec key_gradient{};          // dSᵀ · Q
  // Subtracts the keys' mean over the sequence before rounding, which the softmax does not see
  // (SageAttention).
  bool smooth_keys = false;

  std::array<GemmSpec*, 6> products() {
    return {&scores, &output, &value_gradient, &probability_gradient, &query_gradient, &key_gradient};
  }
  std::array<GemmSpec, 6> products() const {
    return {scores, output, value_gradient, probability_gradient, query_gradient, key_gradient};
  }
  bool rounds() const { return products() != std::array<GemmSpec, 6>(); }

  bool operator==(const AttentionRecipe&) const = default;
};

constexpr std::array<std::string_view, 6> kAttentionProductNames{
    "scores", "output", "value_gradient", "probability_gradient", "query_gradient", "key_gradient"};

// Everything that decides a run's rounding. Start from a preset, and change what you like.
struct Precision {
  Precision() : Precision("bf16") {}
  // The preset's name may be in any letter case. An unknown name throws an error that lists the presets.
  explicit Precision(std::string_view preset);

  static std::vector<std::string_view> presets();

  // Sets the scale rule of every operand in an MX format.
  void set_scale_rule(ScaleRule rule);
  // Sets the block size of every weight with FP32 block scales; 0 means a whole row.
  void set_group_size(int64_t size);
  // The precision at the end of a run, with every override and QAT in effect from step 1. After QAT, this is
  // how the exported model runs: in FP32, except for the quantised operands.
  Precision at_end() const;
  // A copy in which the activations, and everything else but the recipes' operands, are FP32.
  Precision in_fp32() const;
  bool is_qat() const;
  bool has_quantizer() const;
  // Throws if a setting is out of range or contradicts another.
  void validate() const;

  std::string name;
  DType compute = DType::fp32;  // of activations, and of the weights' copy that is quantised for GEMMs
  Recipe recipe;                // for `Linear` layers
  QuantSpec fallback;           // for every other matrix product, such as a language model's head
  bool loss_scaling = false;
  bool masters = true;  // FP32 master weights; if false, each update's result is rounded to `compute`
  GridPull pull;
  int64_t qat_start = 1;  // before this step, `straight_through` layers take the fallback

  // These three choose each layer's recipe. Where they conflict, the one declared later wins.
  double fallback_tail = 0;               // the fraction of layers, at the end, that takes the fallback
  std::vector<RecipeOverride> overrides;  // the last one that applies wins
  std::vector<std::string> exclude;       // patterns for layers that always take the fallback

  // These four options trade a little accuracy for fewer bytes. The two dtypes must be FP32 or `compute`.
  DType logits = DType::fp32;
  DType residual = DType::fp32;  // of the residual stream and its gradient
  bool quantized_head = false;   // whether the head takes `recipe` instead of the fallback
  // Whether GEMM epilogues apply GPT-2's GELU to the unrounded sums, and compute the biases' gradients.
  bool gemm_epilogues = false;

  // Instead of a `fallback_tail`: how many whole blocks, at the end, take the fallback. A block is the layers
  // whose names agree up to their first number, such as "blocks.3".
  int64_t fallback_blocks = 0;
  OsciReset osci_reset{};
  DelayedScaling delayed_scaling{};
  AttentionRecipe attention{};
};

}  // namespace mantissa
