#include "cli/format_flags.h"

#include <algorithm>

#include "core/check.h"
#include "core/named_table.h"

namespace mantissa::cli {
namespace {

enum class ActivationScale : uint8_t { token, group, tensor, calibrated };

constexpr auto kActivationScales =
    std::to_array<Named<ActivationScale>>({{"token", ActivationScale::token},
                                           {"group", ActivationScale::group},
                                           {"tensor", ActivationScale::tensor},
                                           {"static", ActivationScale::calibrated}});

bool has_free_scales(const QuantSpec& spec) {
  return spec.block_scale == BlockScale::fp32 || spec.block_scale == BlockScale::none;
}

QuantSpec in_groups(QuantSpec spec, int64_t size) {
  spec.block_scale = BlockScale::fp32;
  spec.tensor_scale = TensorScale::none;
  return spec.with_group_size(size);
}

QuantSpec changed_weights(QuantSpec spec, const FormatFlags& flags) {
  if (!spec.element.packed()) return spec;
  if (flags.group_size && has_free_scales(spec)) spec = in_groups(spec, *flags.group_size);
  if (!flags.scale_rule.empty() && spec.block_scale == BlockScale::e8m0)
    spec.scale_rule = scale_rule_named(flags.scale_rule);
  if (flags.asymmetric) {
    require(spec.element.kind == ElementFormat::Kind::integer && spec.block_scale == BlockScale::fp32,
            "--asymmetric takes --format int4 or int8");
    spec.zero_point = ZeroPoint::whole;
  }
  return spec;
}

QuantSpec scaled_by(QuantSpec spec, ActivationScale scale) {
  if (scale == ActivationScale::token) return has_free_scales(spec) ? in_groups(spec, 0) : spec;
  if (scale == ActivationScale::group) return has_free_scales(spec) ? in_groups(spec, 32) : spec;
  require(spec.block_scale != BlockScale::e8m0,
          "MX activations have only their blocks' scales, so leave out --activation-scale");
  if (has_free_scales(spec)) spec = {.element = spec.element};
  spec.tensor_scale = scale == ActivationScale::tensor ? TensorScale::current : TensorScale::delayed;
  return spec;
}

LayerFormat changed(LayerFormat format, const FormatFlags& flags, CompressMethod method) {
  const QuantSpec weights = format.weights = changed_weights(format.weights, flags);
  const bool implied = method == CompressMethod::atom ||
                       (method == CompressMethod::smoothquant && weights.element.bits == 8) ||
                       !flags.activation_scale.empty();
  if (lower_case(flags.activations) == "none") return {weights};
  if (!flags.activations.empty() || (implied && !format.inputs)) {
    QuantSpec inputs = flags.activations.empty() ? weights : format_named(flags.activations);
    inputs.zero_point = ZeroPoint::none;
    // Scale the inputs as inference engines do when they run the model.
    if (inputs.block_scale == BlockScale::e8m0) inputs.scale_rule = usual_input_rule(inputs.element);
    if (inputs.block_scale == BlockScale::e4m3) inputs.tensor_scale = TensorScale::delayed;
    format.inputs = inputs.element.bits == 8 ? scaled_by(inputs, ActivationScale::token) : inputs;
  }
  if (format.inputs && !flags.activation_scale.empty())
    format.inputs = scaled_by(
        *format.inputs, row_named(kActivationScales, flags.activation_scale, "--activation-scale").value);
  return format;
}

}  // namespace

void FormatFlags::add_to(std::vector<Flag>& flags) {
  for (Flag own :
       {flag("--format", "NAME",
             "int8, int4, nf4, fp8, mxfp8, mxfp6, mxfp4, nvfp4, or any with scales in `mantissa formats` "
             "(default: that of the model's QAT)",
             format),
        flag("--group-size", "N", "weights that share an FP32 scale; 0 for a row (default: the format's)",
             group_size),
        flag("--asymmetric", "give integers a zero point", asymmetric),
        flag("--scale-rule", "RULE", "floor, ceil or nearest, for MX weights (default: floor)", scale_rule),
        flag("--activations", "NAME",
             "round the layers' inputs too, to this format, or none (default: for smoothquant and atom, as "
             "the weights)",
             activations),
        flag("--activation-scale", "KIND",
             "token, group (of 32), tensor, or static from --data (default: token for 8 bits, static for "
             "nvfp4)",
             activation_scale),
        flag("--head", "NAME", "also pack the head and the token embedding, in this format", head),
        flag("--exclude", "PATTERN...", "linear layers to leave as they are, such as 'blocks.0.*'",
             exclude)}) {
    own.group = "Format";
    flags.push_back(std::move(own));
  }
}

std::optional<LayerFormat> FormatFlags::head_format() const {
  if (head.empty()) return {};
  LayerFormat own = changed({format_named(head)}, *this, CompressMethod::rtn);
  // Nothing calibrates the head.
  if (own.inputs && own.inputs->tensor_scale == TensorScale::delayed) own.inputs.reset();
  return own;
}

LayerFormats FormatFlags::resolve(const ModelFolder& folder, const LanguageModel& model,
                                  const CompressOptions& options) const {
  const LayerFormats& trained = folder.qat_formats();
  require(!format.empty() || !trained.empty() || options.pruning != Pruning::none,
          "name a format with --format, such as int4, int8, fp8, mxfp4 or nvfp4");
  const QuantSpec asked =
      format.empty() ? QuantSpec{element_of(folder.stored_dtype())} : format_named(format);
  require(format.empty() || asked.element.packed() || options.pruning != Pruning::none,
          "--format {} is not a quantised one; try int8, int4, nf4, fp8, an MX format or nvfp4", format);
  const bool as_trained =
      !trained.empty() && (format.empty() || std::ranges::all_of(trained, [&](const auto& layer) {
                             return layer.second.weights.element == asked.element &&
                                    layer.second.weights.block_scale == asked.block_scale;
                           }));
  LayerFormats formats;
  for (const auto& [layer, usual] : uniform_formats(model, {asked}, exclude)) {
    if (!as_trained || trained.contains(layer))
      formats[layer] = changed(as_trained ? trained.at(layer) : usual, *this, options.method);
  }
  return formats;
}

}  // namespace mantissa::cli
