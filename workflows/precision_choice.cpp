#include "workflows/precision_choice.h"

#include <fmt/ranges.h>

#include "core/json.h"
#include "core/named_table.h"
#include "kernels/gemm.h"

namespace mantissa {
namespace {

// A recipe's name becomes part of a folder name, where percent-encoding can triple its length.
constexpr size_t kMaxNameBytes = 80;

constexpr auto kRoundings = std::to_array<Named<Rounding>>(
    {{"nearest", Rounding::nearest_even}, {"stochastic", Rounding::stochastic}});
constexpr auto kBlockScales = std::to_array<Named<BlockScale>>({{"none", BlockScale::none},
                                                                {"e8m0", BlockScale::e8m0},
                                                                {"e4m3", BlockScale::e4m3},
                                                                {"fp32", BlockScale::fp32}});
constexpr auto kTensorScales = std::to_array<Named<TensorScale>>(
    {{"none", TensorScale::none}, {"current", TensorScale::current}, {"delayed", TensorScale::delayed}});

constexpr auto kZeroPoints = std::to_array<Named<ZeroPoint>>(
    {{"none", ZeroPoint::none}, {"whole", ZeroPoint::whole}, {"real", ZeroPoint::real}});

constexpr auto kDTypes =
    std::to_array<Named<DType>>({{"fp32", DType::fp32}, {"bf16", DType::bf16}, {"fp16", DType::fp16}});

thread_local std::vector<std::shared_ptr<const Quantizer>> named_quantizers;

class AbsentQuantizer final : public Quantizer {
 public:
  explicit AbsentQuantizer(std::string name) : name_(std::move(name)) {}

  std::string name() const override { return name_; }
  Tensor round(const Tensor& /*x*/, int /*summed_axis*/, const RandomNumbers& /*random*/) const override {
    fail(
        "the quantiser '{}' is a Python function; pass the mantissa.Recipe that holds it, or use another "
        "precision",
        name_);
  }

 private:
  std::string name_;
};

std::shared_ptr<const Quantizer> quantizer_named(const std::string& name) {
  const auto found = std::ranges::find(named_quantizers, name, &Quantizer::name);
  if (found != named_quantizers.end()) return *found;
  return name.empty() ? nullptr : std::make_shared<AbsentQuantizer>(name);
}

BlockShape block_named(const std::string& name) {
  const std::string text = lower_case(name);
  if (text == "row") return {1, BlockShape::kWholeAxis};
  const size_t times = text.find('x');
  const BlockShape block{
      times == std::string::npos ? 1 : parse_number<int64_t>("block", text.substr(0, times)),
      parse_number<int64_t>("block", text.substr(times + 1))};
  require(std::min(block.rows, block.columns) >= 1 && std::max(block.rows, block.columns) <= INT32_MAX,
          "a block is like 32, 16x16 or row, not '{}'", name);
  return block;
}

void apply(const proto::Operand& given, OperandSpec& operand) {
  QuantSpec& format = operand.format;
  if (given.has_format()) {
    const ScaleRule rule = std::exchange(format, format_named(given.format())).scale_rule;
    if (is_fitted(rule) ? format == format_named("nvfp4") : format.block_scale == BlockScale::e8m0)
      format.scale_rule = rule;
  }
  if (given.has_quantizer()) operand.quantizer = quantizer_named(given.quantizer());
  if (given.has_rounding()) operand.rounding = row_named(kRoundings, given.rounding(), "rounding").value;
  if (given.has_block_scale())
    format.block_scale = row_named(kBlockScales, given.block_scale(), "block_scale").value;
  if (given.has_block_scale() && format.block_scale == BlockScale::none) format.block = {};
  if (given.has_block()) format.block = block_named(given.block());
  if (given.has_tensor_scale())
    format.tensor_scale = row_named(kTensorScales, given.tensor_scale(), "tensor_scale").value;
  if (given.has_zero_point())
    format.zero_point = row_named(kZeroPoints, given.zero_point(), "zero_point").value;
  if (!given.has_scale_rule()) return;
  if (format.block_scale == BlockScale::e4m3 && lower_case(given.scale_rule()) == "plain") {
    format.scale_rule = ScaleRule::floor;
    return;
  }
  format.scale_rule = scale_rule_named(given.scale_rule());
  require(
      is_fitted(format.scale_rule) || format.block_scale == BlockScale::e8m0,
      "scale_rule needs e8m0 scales, which {} has not; NVFP4 takes plain, four-over-six, search or ms-eden",
      describe(format));
}

// The fields that a linear layer's GEMMs share with attention's products. Call it after setting the operands.
void apply_to_product(const auto& given, std::string_view name, GemmSpec& gemm) {
  if (given.has_rotation()) gemm.rotation = {given.rotation()};
  if (given.has_fresh_signs()) gemm.rotation.fresh_signs = given.fresh_signs();
  if (given.has_fast_accumulation()) gemm.fast_accumulation = given.fast_accumulation();
  require(!given.fast_accumulation() || kernels::accumulate_fast(gemm.left.format, gemm.right.format),
          "fast_accumulation needs FP8 operands with at most a tensor scale, but {} multiplies {} by {}",
          name, describe(gemm.left.format), describe(gemm.right.format));
}

void apply(const proto::Attention& given, AttentionRecipe& attention) {
  const std::array own{&given.scores(),         &given.output(),
                       &given.value_gradient(), &given.probability_gradient(),
                       &given.query_gradient(), &given.key_gradient()};
  for (size_t index = 0; GemmSpec * product : attention.products()) {
    apply(own[index]->left(), product->left);
    apply(own[index]->right(), product->right);
    apply_to_product(*own[index], kAttentionProductNames[index], *product);
    ++index;
  }
  if (given.has_smooth_keys()) attention.smooth_keys = given.smooth_keys();
}

void apply(const proto::Recipe::Pull& given, GridPull& pull) {
  if (given.has_strength()) pull.strength = given.strength();
  if (given.has_start()) pull.start = given.start();
  if (given.has_power()) pull.power = given.power();
}

void apply(const proto::Recipe::OsciReset& given, OsciReset& reset) {
  constexpr double kPublishedThreshold = 8;
  if (reset.threshold == 0) reset.threshold = kPublishedThreshold;
  if (given.has_threshold()) reset.threshold = given.threshold();
  if (given.has_start()) reset.start = given.start();
  if (given.has_period()) reset.period = given.period();
  if (given.has_window()) reset.window = given.window();
}

void apply(const proto::Recipe::DelayedScaling& given, DelayedScaling& scaling) {
  using Rule = DelayedScaling::Rule;
  constexpr auto kRules =
      std::to_array<Named<Rule>>({{"max", Rule::max}, {"most-recent", Rule::most_recent}});
  if (given.has_history()) scaling.history = given.history();
  if (given.has_margin()) scaling.margin = given.margin();
  if (given.has_rule()) scaling.rule = row_named(kRules, given.rule(), "delayed_scaling's rule").value;
  require(scaling.rule == Rule::max || !given.has_history(),
          "the rule most-recent reads no history; leave one of the two out");
}

// The operand called `tensor` in any config message with the fields `input`, `weight` and `gradient`.
const proto::Operand& tensor_in(const auto& given, std::string_view tensor) {
  if (tensor == "input") return given.input();
  return tensor == "weight" ? given.weight() : given.gradient();
}

Recipe changed(Recipe recipe, const auto& given) {
  if (given.has_straight_through()) recipe.straight_through = given.straight_through();
  if (given.has_backward_from_rounded()) recipe.backward_from_rounded = given.backward_from_rounded();
  const std::array own{&given.forward(), &given.input_gradient(), &given.weight_gradient()};
  const std::array absent{own[0]->has_gradient(), own[1]->has_input(), own[2]->has_weight()};
  for (size_t index = 0; index < own.size(); ++index) {
    GemmSpec& gemm = *recipe.gemms()[index];
    const std::string_view left = kOperandNames[2 * index];
    const std::string_view right = kOperandNames[2 * index + 1];
    require(!absent[index], "{} multiplies only the {} and the {}", kGemmNames[index], left, right);
    for (const auto& [tensor, operand] : {std::pair(left, &gemm.left), std::pair(right, &gemm.right)}) {
      apply(tensor_in(given, tensor), *operand);
      apply(tensor_in(*own[index], tensor), *operand);
    }
    apply_to_product(*own[index], kGemmNames[index], gemm);
  }
  return recipe;
}

bool same_name(std::string_view a, std::string_view b) { return lower_case(a) == lower_case(b); }

Precision find_precision(std::string_view name, const std::vector<Precision>& recipes) {
  std::vector<std::string_view> known = Precision::presets();
  if (std::ranges::count(known, lower_case(name)) > 0) return Precision(name);
  for (const Precision& recipe : recipes) {
    if (same_name(recipe.name, name)) return recipe;
    known.emplace_back(recipe.name);
  }
  fail("unknown precision '{}'; the known ones are {}", name, fmt::format("{}", fmt::join(known, ", ")));
}

Precision defined_by(const proto::Recipe& given, const std::vector<Precision>& earlier) {
  const auto is_it = [&](std::string_view other) { return same_name(other, given.name()); };
  require(!given.name().empty() && given.name().size() <= kMaxNameBytes, "it needs a name of 1 to {} bytes",
          kMaxNameBytes);
  require(Json::parse(to_text(given.name())) == given.name(),
          "its name is not UTF-8; save the config as that");
  require(std::ranges::none_of(Precision::presets(), is_it), "a preset has that name; choose another");
  require(std::ranges::none_of(earlier, is_it, &Precision::name), "it is defined twice");
  Precision precision = find_precision(given.base(), earlier);
  precision.name = given.name();
  precision.recipe = changed(precision.recipe, given);
  if (given.has_loss_scaling()) precision.loss_scaling = given.loss_scaling();
  if (given.has_masters()) precision.masters = given.masters();
  apply(given.pull(), precision.pull);
  if (given.has_osci_reset()) apply(given.osci_reset(), precision.osci_reset);
  apply(given.delayed_scaling(), precision.delayed_scaling);
  apply(given.attention(), precision.attention);
  if (given.has_fallback_tail() || given.has_fallback_blocks()) {
    precision.fallback_tail = given.fallback_tail();
    precision.fallback_blocks = given.fallback_blocks();
  }
  if (given.has_logits()) precision.logits = row_named(kDTypes, given.logits(), "logits").value;
  if (given.has_residual()) precision.residual = row_named(kDTypes, given.residual(), "residual").value;
  if (given.has_quantized_head()) precision.quantized_head = given.quantized_head();
  if (given.has_gemm_epilogues()) precision.gemm_epilogues = given.gemm_epilogues();
  for (const proto::Override& change : given.override()) {
    const Recipe recipe =
        changed(change.has_base() ? find_precision(change.base(), earlier).recipe : precision.recipe, change);
    precision.overrides.push_back(
        {{change.layers().begin(), change.layers().end()}, change.from_step(), recipe});
  }
  precision.validate();
  return precision;
}

}  // namespace

NamedQuantizers::NamedQuantizers(std::vector<std::shared_ptr<const Quantizer>> quantizers)
    : outer_(std::exchange(named_quantizers, std::move(quantizers))) {}

NamedQuantizers::~NamedQuantizers() { named_quantizers = std::move(outer_); }

std::vector<Precision> recipes_in(const TrainConfig& config) {
  std::vector<Precision> recipes;
  for (const proto::Recipe& given : config.recipe()) {
    try {
      recipes.push_back(defined_by(given, recipes));
    } catch (const Error& error) {
      fail("the recipe '{:.100}': {}", given.name(), error.what());
    }
  }
  return recipes;
}

Precision precision_named(std::string_view name, const TrainConfig& config) {
  Precision precision = find_precision(name, recipes_in(config));
  if (!config.scale_rule().empty()) {
    const ScaleRule rule = scale_rule_named(config.scale_rule());
    require(!is_fitted(rule),
            "`scale_rule` takes floor, ceil or nearest; set '{}' for an operand of a recipe in a config",
            config.scale_rule());
    precision.set_scale_rule(rule);
  }
  if (config.has_group_size()) precision.set_group_size(config.group_size());
  if (config.has_qat_start()) precision.qat_start = config.qat_start();
  precision.exclude.assign(config.exclude().begin(), config.exclude().end());
  return precision;
}

std::vector<Precision> precisions_listed(const TrainConfig& config) {
  require(!config.precisions().empty(),
          "name some presets or recipes with `precisions`, such as fp32,bf16,mxfp8");
  std::vector<Precision> precisions;
  for (const std::string& name : config.precisions()) {
    const Precision precision = precision_named(name, config);
    require(std::ranges::count(precisions, precision.name, &Precision::name) == 0,
            "`precisions` names '{}' twice; a repeated one would repeat its runs", precision.name);
    precisions.push_back(precision);
  }
  return precisions;
}

}  // namespace mantissa
