#include "models/hf/format_json.h"

#include "core/config_keys.h"
#include "core/named_table.h"

namespace mantissa {
namespace {

using Kind = ElementFormat::Kind;
constexpr const char* kOwnKey = "mantissa";
constexpr const char* kE8M0 = "torch.uint8";
constexpr const char* kE4M3 = "torch.float8_e4m3fn";

// The element format that compressed-tensors means by a type and a bit width alone.
std::optional<ElementFormat> usual_element(std::string_view type, int64_t bits) {
  if (type == "int" && bits >= 2 && bits <= 8) return integer(static_cast<int>(bits), -(1 << (bits - 1)));
  if (type != "float" || (bits != 4 && bits != 6 && bits != 8)) return {};
  return format_named(bits == 8 ? "e4m3" : (bits == 6 ? "e2m3" : "e2m1")).element;
}

ScaleRule usual_rule(const QuantSpec& spec, bool is_input) {
  return is_input ? usual_input_rule(spec.element) : ScaleRule::floor;
}

Json own_words(const QuantSpec& spec, const char* type, bool is_input) {
  Json own = Json::object();
  if (usual_element(type, spec.element.bits) != spec.element) {
    const auto formats = known_formats();
    const auto named = std::ranges::find(formats, spec.element,
                                         [](const NamedFormat& format) { return format.spec.element; });
    const std::string name =
        named != formats.end() ? std::string(named->name) : describe(QuantSpec{.element = spec.element});
    require(named != formats.end() ||
                (spec.element.kind != Kind::codebook && format_named(name).element == spec.element),
            "the element of {} is that of no named format, so no file can name it", describe(spec));
    own["element_of"] = name;
  }
  if (spec.block_scale == BlockScale::e8m0 && spec.scale_rule != usual_rule(spec, is_input))
    own["scale_rule"] = name_of(spec.scale_rule);
  if (spec.reach != 1) own["reach"] = spec.reach;
  if (spec.zero_point == ZeroPoint::real) own["real_zero_point"] = true;
  return own;
}

Json arguments_of(const QuantSpec& spec, bool is_input) {
  const char* type = spec.element.kind == Kind::minifloat ? "float" : "int";
  const bool is_static = !is_input || spec.tensor_scale == TensorScale::delayed;
  Json json{{"num_bits", spec.element.bits},
            {"type", type},
            {"symmetric", spec.zero_point == ZeroPoint::none},
            {"dynamic", !is_static}};
  require(spec.block_scale != BlockScale::none || spec.tensor_scale != TensorScale::none,
          "{} has no scale, so it cannot be a model's format", describe(spec));
  if (spec.block_scale == BlockScale::none) {
    json["strategy"] = "tensor";
  } else if (spec.block.rows != 1) {
    json.update({{"strategy", "block"}, {"block_structure", {spec.block.rows, spec.block.columns}}});
  } else if (spec.block.columns == BlockShape::kWholeAxis) {
    json["strategy"] = is_input ? "token" : "channel";
  } else {
    json.update({{"strategy", spec.block_scale == BlockScale::e4m3 ? "tensor_group" : "group"},
                 {"group_size", spec.block.columns}});
  }
  if (spec.block_scale == BlockScale::e8m0) json["scale_dtype"] = kE8M0;
  if (spec.block_scale == BlockScale::e4m3) json["scale_dtype"] = kE4M3;
  if (spec.block_scale == BlockScale::e4m3 && is_input && is_static) json["dynamic"] = "local";
  if (const Json own = own_words(spec, type, is_input); !own.empty()) json[kOwnKey] = own;
  return json;
}

BlockShape block_of(ConfigKeys& keys, const std::string& strategy) {
  const int64_t group = keys.whole({"group_size"}).value_or(0);
  if (strategy == "channel" || strategy == "token") return {1, BlockShape::kWholeAxis};
  if (strategy == "group" || strategy == "tensor_group") {
    require(group >= 1, "the strategy {} needs a group_size", strategy);
    return {1, group};
  }
  require(strategy == "block", "the strategy '{:.40}' is not implemented", strategy);
  return read_block_shape(keys.rest().value("block_structure", Json()), "block_structure");
}

QuantSpec read_arguments(ConfigKeys keys, bool is_input) {
  const std::string type = lower_case(keys.text({"type"}).value_or("int"));
  const int64_t bits = keys.whole({"num_bits"}).value_or(8);
  const std::optional<ElementFormat> element = usual_element(type, bits);

  ConfigKeys own = keys.object({kOwnKey}, kOwnKey).value_or(ConfigKeys(Json::object()));
  const std::optional<std::string> other_element = own.text({"element_of"});
  require(other_element || element, "{} bits of type '{:.40}' are not implemented", bits, type);
  QuantSpec spec{.element = other_element ? format_named(*other_element).element : *element,
                 .reach = static_cast<float>(own.number({"reach"}).value_or(1))};
  require(spec.element.packed(), "element_of must name a format of 8 bits or fewer");
  if (!keys.flag({"symmetric"}).value_or(true))
    spec.zero_point = own.flag({"real_zero_point"}).value_or(false) ? ZeroPoint::real : ZeroPoint::whole;

  const bool is_static = keys.rest().value("dynamic", Json(false)) != true;
  const Json group = keys.rest().value("group_size", Json());
  const std::string strategy = lower_case(
      keys.text({"strategy"}).value_or(group.is_null() ? "tensor" : (group == -1 ? "channel" : "group")));
  const std::string scale_type = keys.text({"scale_dtype"}).value_or("");
  const TensorScale whole = is_input && is_static ? TensorScale::delayed : TensorScale::current;
  if (strategy == "tensor") {
    spec.tensor_scale = whole;
  } else {
    spec.block = block_of(keys, strategy);
    spec.block_scale = scale_type == kE8M0 ? BlockScale::e8m0 : BlockScale::fp32;
    if (strategy == "tensor_group" || scale_type == kE4M3)
      std::tie(spec.block_scale, spec.tensor_scale) = std::pair(BlockScale::e4m3, whole);
    require(!is_input || !is_static || spec.tensor_scale == whole,
            "static input scales per {} are not implemented", strategy);
  }
  if (spec.block_scale == BlockScale::e8m0)
    spec.scale_rule =
        scale_rule_named(own.text({"scale_rule"}).value_or(std::string(name_of(usual_rule(spec, is_input)))));
  const Json order = keys.rest().value("actorder", Json());
  require(order.is_null() || order == false || order == "weight" || order == "static",
          "actorder = {:.40} is not implemented", to_text(order));
  spec.validate();
  return spec;
}

}  // namespace

BlockShape read_block_shape(const Json& sizes, std::string_view key) {
  const auto fits = [](const Json& size) {
    return size.is_number_unsigned() && size >= 1 && size <= INT32_MAX;
  };
  require(sizes.is_array() && sizes.size() == 2 && std::ranges::all_of(sizes, fits),
          "{} must be two positive whole numbers", key);
  return {sizes[0].get<int64_t>(), sizes[1].get<int64_t>()};
}

Json to_json(const LayerFormat& format) {
  return {{"weights", arguments_of(format.weights, false)},
          {"input_activations", format.inputs ? arguments_of(*format.inputs, true) : Json()}};
}

LayerFormat read_layer_format(const Json& scheme) {
  require(scheme.is_object(), "a quantisation scheme must be an object");
  ConfigKeys keys(scheme);
  keys.only("output_activations", nullptr);
  const std::optional<ConfigKeys> weights = keys.object({"weights"}, "weights");
  require(weights.has_value(), "a quantisation scheme without weights is not implemented");
  LayerFormat format{read_arguments(*weights, false)};
  if (const auto inputs = keys.object({"input_activations"}, "input_activations"))
    format.inputs = read_arguments(*inputs, true);
  return format;
}

bool needs_own_words(const LayerFormat& format) {
  return std::ranges::any_of(to_json(format),
                             [](const Json& arguments) { return arguments.contains(kOwnKey); });
}

Json to_json(const LayerFormats& formats) {
  std::map<Json, std::vector<std::string>> layers_by_scheme;
  for (const auto& [layer, format] : formats) layers_by_scheme[to_json(format)].push_back(layer);
  Json record;
  for (const auto& [scheme, layers] : layers_by_scheme)
    record["groups"].emplace_back(scheme)["layers"] = layers;
  return record;
}

LayerFormats read_layer_formats(const Json& record) {
  LayerFormats formats;
  for (const Json& group : record.value("groups", Json::array())) {
    const LayerFormat format = read_layer_format(group);
    for (const std::string& layer : ConfigKeys(group).texts("layers")) formats[layer] = format;
  }
  return formats;
}

}  // namespace mantissa
