#include "models/hf/packing_config.h"

#include "core/config_keys.h"
#include "core/named_table.h"
#include "models/hf/packed_tensors.h"

namespace mantissa {
namespace {

constexpr auto kStorages = std::to_array<Named<Storage>>({{"pack-quantized", Storage::int32_words},
                                                          {"int-quantized", Storage::int8},
                                                          {"float-quantized", Storage::fp8},
                                                          {"mxfp8-quantized", Storage::mxfp8},
                                                          {"mxfp6-pack-quantized", Storage::mxfp6},
                                                          {"mxfp4-pack-quantized", Storage::mxfp4},
                                                          {"nvfp4-pack-quantized", Storage::nvfp4},
                                                          {"mantissa-packed", Storage::own},
                                                          {"dense", Storage::dense},
                                                          {"naive-quantized", Storage::int8}});
constexpr const char* kEveryLinear = "Linear";

std::string_view name_of(Storage storage) { return kStorages[static_cast<size_t>(storage)].name; }

bool is_integer(const QuantSpec& spec) { return spec.element.kind == ElementFormat::Kind::integer; }

Storage usual_storage(const LayerFormat& format) {
  const QuantSpec& spec = format.weights;
  if (needs_own_words(format)) return Storage::own;
  if (spec.block_scale == BlockScale::e4m3)
    return spec == format_named("nvfp4") ? Storage::nvfp4 : Storage::own;
  if (spec.block_scale == BlockScale::e8m0) {
    if (is_integer(spec) || spec.block != BlockShape{1, 32}) return Storage::own;
    return spec.element.bits == 8 ? Storage::mxfp8
                                  : (spec.element.bits == 6 ? Storage::mxfp6 : Storage::mxfp4);
  }
  if (!is_integer(spec)) return spec.element.bits == 8 ? Storage::fp8 : Storage::own;
  if (spec.element.bits == 6) return Storage::own;
  return spec.element.bits == 8 && format.inputs && is_integer(*format.inputs) ? Storage::int8
                                                                               : Storage::int32_words;
}

// The tensors show how the codes are laid out, whatever the config says: writers disagree on the formats'
// names, and some call a packed folder frozen.
Storage storage_found(const LayerPacking& packing, const std::string& module, const Unclaimed& unclaimed) {
  const QuantSpec& spec = packing.format.weights;
  const StoredTensor* weight = unclaimed.find(module + ".weight");
  if (packing.storage == Storage::own) return Storage::own;
  if (weight != nullptr && weight->floating_dtype() && unclaimed.has(module + ".weight_scale"))
    return Storage::dense;
  if (is_integer(spec))
    return weight != nullptr && weight->type == "I8" ? Storage::int8 : Storage::int32_words;
  return spec.element.bits == 8 ? Storage::fp8 : Storage::mxfp4;
}

LayerPacking read_scheme(Json scheme, const std::string& common_format) {
  require(scheme.is_object(), "a quantisation scheme must be an object");
  const Storage storage =
      row_named(kStorages, ConfigKeys(scheme).text({"format"}).value_or(common_format), "format").value;
  for (const char* side : {"weights", "input_activations"}) {
    // Older writers left the type of an MX format's scales unsaid.
    Json& arguments = scheme[side];
    if (storage >= Storage::mxfp8 && storage <= Storage::mxfp4 && arguments.is_object() &&
        arguments["group_size"] == 32 && arguments["scale_dtype"].is_null())
      arguments["scale_dtype"] = "torch.uint8";
  }
  Json& inputs = scheme["input_activations"];
  const bool has_input_zero_point =
      inputs.is_object() && inputs["symmetric"] == false && inputs["dynamic"] != true;
  if (has_input_zero_point) inputs["symmetric"] = true;
  LayerPacking packing{
      .format = read_layer_format(scheme), .storage = storage, .has_input_zero_point = has_input_zero_point};
  if (auto outliers = ConfigKeys(scheme, "quantization_config's ").object({"outliers"}, "outliers")) {
    packing.outlier_format = read_layer_format(outliers->rest());
    packing.outliers = outliers->whole({"channels"}).value_or(0);
    require(packing.outliers >= 1 && storage == Storage::own,
            "outliers need some channels, and the format {}", name_of(Storage::own));
  }
  return packing;
}

ElementFormat read_kv_element(const Json& arguments) {
  const QuantSpec spec = read_layer_format({{"weights", arguments}}).weights;
  require(spec.block_scale == BlockScale::none && arguments.value("dynamic", Json(false)) != true,
          "kv_cache_scheme is implemented only with one static scale for each tensor");
  return spec.element;
}

// The piece's format without the settings that chose its scales, which a reader of the file does not need.
LayerFormat format_of(const PackedWeight::Piece& piece) {
  LayerFormat format{piece.matrix.spec, piece.input};
  format.weights.scale_rule = ScaleRule::floor;
  format.weights.reach = 1;
  return format;
}

}  // namespace

LayerPacking LayerPacking::of(const PackedWeight& weight) {
  require(weight.pieces[0].input_offset == 0,
          "a static zero point of the inputs cannot be written; save with `unpack`");
  LayerPacking packing{format_of(weight.pieces[0])};
  if (weight.pieces.size() > 1) {
    packing.outliers = weight.pieces[1].matrix.columns;
    packing.outlier_format = format_of(weight.pieces[1]);
  } else if (weight.is_one_matrix()) {
    packing.storage = usual_storage(packing.format);
  }
  return packing;
}

PackingConfig::Names::Names(const std::vector<std::string>& entries) {
  for (const std::string& entry : entries) {
    if (entry.starts_with("re:")) {
      patterns.emplace_back("^(?:" + entry.substr(3) + ")");
    } else {
      exact.insert(without_prefixes(entry));
    }
  }
}

bool PackingConfig::Names::has(const std::string& module) const {
  return exact.contains(without_prefixes(module)) ||
         std::ranges::any_of(patterns,
                             [&](const Pattern& pattern) { return pattern.find(module, 0).has_value(); });
}

PackingConfig::PackingConfig(const Json& config)
    : ignored_(ConfigKeys(config, "quantization_config.").texts("ignore")) {
  ConfigKeys keys(config, "quantization_config.");
  if (const auto cache = keys.object({"kv_cache_scheme"}, "kv_cache_scheme"))
    kv_element_ = read_kv_element(cache->rest());
  keys.only("transform_config", Json::object());
  if (auto sparsity = keys.object({"sparsity_config"}, "sparsity_config")) sparsity->only("format", "dense");
  const std::string common = keys.text({"format"}).value_or("dense");
  const Json groups =
      keys.object({"config_groups"}, "config_groups").value_or(ConfigKeys(Json::object())).rest();
  require(!groups.empty() || kv_element_, "quantization_config has no config_groups");
  for (const Json& scheme : groups) {
    const LayerPacking packing = read_scheme(scheme, common == "mixed-precision" ? "dense" : common);
    groups_.emplace_back(Names(ConfigKeys(scheme, "quantization_config's ").texts("targets")), packing);
  }
}

std::optional<LayerPacking> PackingConfig::packing_of(const StoredMatrix& module) const {
  const char* kind = module.is_embedding ? "Embedding" : kEveryLinear;
  if (ignored_.has(module.name) || ignored_.exact.contains(kind)) return {};
  // A group that names the module wins, then one whose pattern matches it, then one that targets its class.
  for (const int rank : {0, 1, 2}) {
    for (const auto& [targets, packing] : groups_) {
      if (rank == 1 ? targets.has(module.name)
                    : targets.exact.contains(rank == 0 ? without_prefixes(module.name) : kind))
        return packing;
    }
  }
  return {};
}

PackedSource PackingConfig::claim_module(const StoredMatrix& module, Unclaimed& unclaimed) const {
  std::optional<LayerPacking> packing = packing_of(module);
  if (!packing || (module.is_embedding && !unclaimed.has(module.name + ".weight_scale"))) return {};
  packing->storage = storage_found(*packing, module.name, unclaimed);
  return claim_packed(*packing, module, unclaimed);
}

Json PackingConfig::write(const std::vector<std::pair<std::string, std::optional<LayerPacking>>>& modules,
                          bool has_embedding) {
  std::map<Json, std::vector<std::string>> targets_by_scheme;
  Json config{{"quant_method", "compressed-tensors"},
              {"quantization_status", "compressed"},
              {"ignore", Json::array()}};
  for (const auto& [module, packing] : modules) {
    if (!packing) {
      config["ignore"].push_back(module);
      continue;
    }
    Json scheme = to_json(packing->format);
    scheme["format"] = name_of(packing->storage);
    if (packing->outliers > 0)
      (scheme["outliers"] = to_json(packing->outlier_format))["channels"] = packing->outliers;
    config["format"] = config.value("format", scheme["format"]) == scheme["format"] ? scheme["format"]
                                                                                    : Json("mixed-precision");
    targets_by_scheme[scheme].push_back(module);
  }
  for (int index = 0; const auto& [scheme, targets] : targets_by_scheme)
    (config["config_groups"][fmt::format("group_{}", index++)] = scheme)["targets"] =
        targets_by_scheme.size() == 1 && !has_embedding ? Json{kEveryLinear} : Json(targets);
  return config;
}

}  // namespace mantissa
