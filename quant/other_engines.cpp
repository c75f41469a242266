#include "quant/other_engines.h"

#include "autograd/parameter_storage.h"
#include "core/check.h"
#include "models/family.h"
#include "models/hf/packing_config.h"

namespace mantissa {
namespace {

// Says why other inference engines cannot load the saved folder. Empty if they can.
std::string obstacle_to_engines(const LanguageModel& model) {
  for (const Parameter* weight : model.parameters()) {
    const std::optional<PackedWeight> packed = ParameterStorage::of(*weight).packed();
    if (!packed) continue;
    if (family_of(model.config().arch).stores_transposed)
      return "compressed-tensors has no packed form of GPT-2's Conv1D layers; `mantissa export` makes a GGUF "
             "file";
    if (LayerPacking::of(*packed).storage == Storage::own)
      return "compressed-tensors has no such format; it has int4, int8, fp8, the MX floats and nvfp4";
    const QuantizedTensor& matrix = packed->pieces[0].matrix;
    if (const int64_t group = matrix.spec.block.columns; group > 1 && matrix.columns % group != 0)
      return fmt::format(
          "compressed-tensors needs groups that divide each layer's inputs, and {} has {} for groups of {}{}",
          weight->name(), matrix.columns, group,
          matrix.spec.block_scale == BlockScale::fp32 ? "; choose another --group-size" : "");
  }
  return "";
}

bool is_integer(const QuantSpec& spec) { return spec.element.kind == ElementFormat::Kind::integer; }

bool is_per_row(const QuantSpec& spec) { return spec.block == BlockShape{1, BlockShape::kWholeAxis}; }

// The next two follow vLLM's choice of a scheme, in its compressed_tensors.py. They are empty if it has one
// for exactly this format.
std::string_view vllm_on_weights_alone(const QuantSpec& weights) {
  if (is_integer(weights)) {
    if (weights.element.bits != 4 && weights.element.bits != 8)
      return "has a scheme for integers of this width only in some versions";
    const int64_t group = weights.block.columns;
    return is_per_row(weights) || group == 32 || group == 64 || group == 128
               ? ""
               : "has Marlin kernels only for whole rows and for groups of 32, 64 or 128";
  }
  if (weights.block_scale == BlockScale::e4m3) return "";
  if (weights.block_scale != BlockScale::e8m0)
    return weights.block_scale == BlockScale::none || is_per_row(weights)
               ? ""
               : "has no scheme for FP8 weights in groups; leave out --group-size";
  if (weights.element.bits == 6) return "has no scheme for MXFP6";
  return weights.element.bits == 8 ? "rounds the inputs of MXFP8 weights to MXFP8 too"
                                   : "may round the inputs of MXFP4 weights to MXFP4 too, from Blackwell on";
}

std::string_view vllm_on(const QuantSpec& weights, const QuantSpec& inputs) {
  const bool is_static = inputs.tensor_scale == TensorScale::delayed;
  const bool is_symmetric = weights.zero_point == ZeroPoint::none;
  if (is_integer(weights) && weights.element.bits == 4 && is_symmetric && inputs.element.bits == 8 &&
      is_per_row(inputs))
    return is_integer(inputs) ? "has a scheme for INT4 weights with INT8 inputs, but only some of its "
                                "versions read this packing of them"
                              : "runs INT4 weights with FP8 inputs only on Hopper, and in groups of 128";
  bool has_scheme = inputs.element == weights.element && is_symmetric;
  if (weights.block_scale == BlockScale::e4m3) {
    has_scheme &= is_static;
  } else if (weights.block_scale == BlockScale::e8m0) {
    has_scheme &= weights.element.bits != 6;
  } else {
    has_scheme &= weights.element.bits == 8 &&
                  (weights.block_scale == BlockScale::none || is_per_row(weights)) &&
                  (!is_integer(inputs) || is_static || is_per_row(inputs));
  }
  return has_scheme ? ""
                    : "has no scheme for these weights with these activations; it has fp8 for both, int8 for "
                      "both with a static scale or one per token, mxfp8 or mxfp4 for both, and nvfp4 with a "
                      "static scale";
}

}  // namespace

std::vector<std::string> notes_on_other_engines(const LanguageModel& model, const LayerFormat& format) {
  if (const std::string obstacle = obstacle_to_engines(model); !obstacle.empty())
    return {"only Mantissa reads this folder: " + obstacle};
  if (!format.weights.element.packed()) return {};
  const std::string_view remark =
      format.inputs ? vllm_on(format.weights, *format.inputs) : vllm_on_weights_alone(format.weights);
  return remark.empty() ? std::vector<std::string>() : std::vector{fmt::format("vLLM {}", remark)};
}

}  // namespace mantissa
