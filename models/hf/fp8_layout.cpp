// quant_method fp8: E4M3 weights with a scale for each tensor, as AutoFP8 writes them, or for each block, as
// DeepSeek does.
#include "core/config_keys.h"
#include "core/host_device.h"
#include "core/named_table.h"
#include "kernels/elementwise.h"
#include "models/hf/format_json.h"
#include "models/hf/packed_layout.h"

namespace mantissa {
namespace {

class Fp8Layout final : public PackedLayout {
 public:
  explicit Fp8Layout(ConfigKeys keys) {
    keys.only("fmt", "e4m3");
    const std::string scheme = lower_case(keys.text({"activation_scheme"}).value_or("dynamic"));
    require(scheme == "dynamic" || scheme == "static", "activation_scheme '{:.40}' is not implemented",
            scheme);
    const std::string scales = keys.text({"scale_fmt"}).value_or("float");
    require(scales == "float" || scales == "ue8m0", "scale_fmt '{:.40}' is not implemented", scales);
    // Without blocks, dynamic inputs get a scale for each token, as in vLLM.
    inputs_.block = {1, BlockShape::kWholeAxis};
    if (const Json sizes = keys.rest().value("weight_block_size", Json()); !sizes.is_null()) {
      weights_ = {.element = element_,
                  .block = read_block_shape(sizes, "weight_block_size"),
                  .block_scale = BlockScale::fp32};
      inputs_.block.columns = weights_.block.columns;
    }
    if (scales == "ue8m0")
      std::tie(inputs_.block_scale, inputs_.scale_rule) = std::pair(BlockScale::e8m0, ScaleRule::ceil);
    if (scheme == "static") inputs_ = {.element = element_, .tensor_scale = TensorScale::delayed};
  }

 private:
  // The lists of modules that were left out have several spellings, so the weight's type decides.
  PackedSource claim_module(const StoredMatrix& module, Unclaimed& unclaimed) const override {
    const StoredTensor* weight = unclaimed.find(module.name + ".weight");
    if (weight == nullptr || weight->floating_dtype()) return {};
    const auto either = [&](const char* usual, const char* other) {
      return module.name + (unclaimed.has(module.name + other) ? other : usual);
    };
    const BlockShape block =
        weights_.block_scale == BlockScale::none ? BlockShape{module.rows, module.columns} : weights_.block;
    const StoredTensor codes = unclaimed.claim(weight->name, {module.rows, module.columns}, "F8_E4M3");
    // Despite its name, weight_scale_inv multiplies the codes too.
    const StoredTensor scales =
        unclaimed.claim(either(".weight_scale", ".weight_scale_inv"),
                        {ceil_div(module.rows, block.rows), ceil_div(module.columns, block.columns)});
    Tensor multiplier;
    if (inputs_.tensor_scale == TensorScale::delayed)
      multiplier = Tensor::scalar(1 / unclaimed.claim_scale(either(".input_scale", ".activation_scale")));
    return [=, files = unclaimed.files(), weights = weights_, inputs = inputs_] {
      const QuantizedTensor matrix =
          QuantizedTensor::empty(weights, module.rows, module.columns, Device::cpu);
      copy_codes(files->read(codes), matrix.codes, matrix);
      kernels::convert(files->read(scales).flat(),
                       (matrix.block_scales.defined() ? matrix.block_scales : matrix.tensor_scale).flat());
      return PackedWeight{{{matrix, inputs, multiplier}}};
    };
  }

  std::optional<ElementFormat> kv_element(bool has_scales) const override {
    return has_scales ? std::optional(element_) : std::nullopt;
  }

  ElementFormat element_ = format_named("e4m3").element;
  QuantSpec weights_{.element = element_, .tensor_scale = TensorScale::current};
  QuantSpec inputs_{.element = element_, .block_scale = BlockScale::fp32};
};

}  // namespace

std::shared_ptr<const PackedLayout> fp8_layout(const Json& config) {
  return std::make_shared<Fp8Layout>(ConfigKeys(config, "quantization_config."));
}

}  // namespace mantissa
