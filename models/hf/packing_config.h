#pragma once

// config.json's quantization_config, as compressed-tensors defines it.

#include <set>
#include "models/hf/format_json.h"
#include "models/hf/packed_layout.h"
#include "tokenizer/pattern.h"

namespace mantissa {

// How a layer's codes are laid out in the file. `own` holds any format, but only Mantissa can read it.
// `dense` has the unrounded weights beside their scales.
enum class Storage : uint8_t { int32_words, int8, fp8, mxfp8, mxfp6, mxfp4, nvfp4, own, dense };

struct LayerPacking {
  LayerFormat format;
  Storage storage = Storage::own;
  // The last `outliers` input channels, in the stored order, use `outlier_format`.
  int64_t outliers = 0;
  LayerFormat outlier_format{};
  bool has_input_zero_point = false;  // beside a static input scale

  static LayerPacking of(const PackedWeight& weight);
  bool operator==(const LayerPacking&) const = default;
};

class PackingConfig final : public PackedLayout {
 public:
  // Throws, naming the setting, if a setting is not implemented.
  explicit PackingConfig(const Json& config);

  // Builds a quantization_config. `modules` must list every linear module, including the head, and the
  // embedding if that is packed.
  static Json write(const std::vector<std::pair<std::string, std::optional<LayerPacking>>>& modules,
                    bool has_embedding);

 private:
  // A set of modules, given by exact names and by regular expressions.
  struct Names {
    explicit Names(const std::vector<std::string>& entries);
    bool has(const std::string& module) const;

    std::set<std::string> exact;
    std::vector<Pattern> patterns;
  };

  // The packing that the config gives the module, or empty if it is not quantised.
  std::optional<LayerPacking> packing_of(const StoredMatrix& module) const;
  PackedSource claim_module(const StoredMatrix& module, Unclaimed& unclaimed) const override;
  std::optional<ElementFormat> kv_element(bool /*has_scales*/) const override { return kv_element_; }

  std::optional<ElementFormat> kv_element_;
  std::vector<std::pair<Names, LayerPacking>> groups_;
  Names ignored_;
};

}  // namespace mantissa
