// quant_method gptq and awq. Both store unsigned codes in int32 words, with a scale and a zero point for each
// group of inputs and each output: weight = scale × (code − zero point).
#include <algorithm>
#include <numeric>

#include "core/config_keys.h"
#include "core/host_device.h"
#include "core/named_table.h"
#include "kernels/elementwise.h"
#include "models/hf/packed_layout.h"

namespace mantissa {
namespace {

struct Settings {
  explicit Settings(ConfigKeys& keys)
      : bits(keys.whole({"bits", "w_bit"}).value_or(4)),
        group(keys.whole({"group_size", "q_group_size"}).value_or(128)) {
    require((bits >= 2 && bits <= 4) || bits == 8, "quantization_config.bits must be 2, 3, 4 or 8, not {}",
            bits);
    require(group == -1 || group >= 1, "quantization_config.group_size must be -1 or at least 1, not {}",
            group);
  }

  int64_t bits, group;
  bool is_awq = false;
  int zero_offset = 0;  // GPTQ's first format stores each zero point less one
  // GPTQModel subtracts those ones from whole words, so a zero point of 0 borrows from the next.
  uint32_t word_offset = 0;
};

struct StoredGroups {
  // AWQ interleaves the outputs within a word, whose nibbles hold the columns 0, 2, 4, 6, 1, 3, 5 and 7.
  int64_t field_of(int64_t output) const {
    return settings.is_awq ? output / 8 * 8 + output % 8 / 2 + output % 2 * 4 : output;
  }

  // The inputs in the order of their groups, which GPTQ's desc_act scatters. Undefined if they are in order.
  Tensor channels(const WeightFiles& files) const {
    if (!group_of_input) return {};
    const Tensor stored = files.read(*group_of_input);
    const int32_t* groups = stored.data<int32_t>();
    Tensor order = Tensor::empty({columns}, DType::int32);
    std::iota(order.ints().begin(), order.ints().end(), 0);
    std::ranges::stable_sort(order.ints(), {}, [&](int32_t input) { return groups[input]; });
    for (int64_t place = 0; const int32_t input : order.ints())
      require(groups[input] == place++ / group, "{}: {} does not put {} inputs in each group", files.path(),
              group_of_input->name, group);
    return std::ranges::is_sorted(order.ints()) ? Tensor() : order;
  }

  void read_grid(const WeightFiles& files, QuantizedTensor& matrix) const {
    const int bits = static_cast<int>(settings.bits);
    const Tensor stored_scales = kernels::converted(files.read(scales), DType::fp32),
                 stored_zeros = files.read(zeros).clone();
    for (int64_t word = 0; word < stored_zeros.elements(); ++word)
      stored_zeros.data<uint32_t>()[word] += settings.word_offset;
    const int64_t groups = matrix.block_scales.columns();
    for (int64_t at = 0; at < rows * groups; ++at) {
      const BitFields fields{stored_zeros.data<uint32_t>() + at % groups * zeros.shape[1], 1, bits};
      const int zero = (fields.at(field_of(at / groups)) + settings.zero_offset) % (1 << bits);
      matrix.block_scales.data<float>()[at] = stored_scales.data<float>()[at % groups * rows + at / groups];
      matrix.zero_points.data<float>()[at] = static_cast<float>(zero + matrix.spec.element.lowest);
    }
    if (std::ranges::count(matrix.zero_points.floats(), 0) < matrix.zero_points.elements()) return;
    matrix.spec.zero_point = ZeroPoint::none;
    matrix.zero_points = {};
  }

  PackedWeight read(const WeightFiles& files) const {
    const int bits = static_cast<int>(settings.bits), lowest = -(1 << (bits - 1));
    QuantizedTensor matrix = QuantizedTensor::empty({.element = integer(bits, lowest),
                                                     .block = {1, std::max<int64_t>(settings.group, 0)},
                                                     .block_scale = BlockScale::fp32,
                                                     .zero_point = ZeroPoint::whole},
                                                    rows, columns, Device::cpu);
    read_grid(files, matrix);
    const Tensor order = channels(files), stored = files.read(codes);
    const uint32_t* words = stored.data<uint32_t>();
    set_integers(matrix, [&](int64_t output, int64_t column) {
      const int64_t input = order.defined() ? order.data<int32_t>()[column] : column;
      return lowest + (settings.is_awq
                           ? BitFields{words + input * codes.shape[1], 1, bits}.at(field_of(output))
                           : BitFields{words + output, rows, bits}.at(input));
    });
    return {{{.matrix = matrix, .channels = order}}};
  }

  Settings settings;
  int64_t rows, columns, group;
  StoredTensor codes{}, zeros{}, scales{};
  std::optional<StoredTensor> group_of_input{};
};

class GptqLayout final : public PackedLayout {
 public:
  explicit GptqLayout(const Settings& settings) : settings_(settings) {}

 private:
  PackedSource claim_module(const StoredMatrix& module, Unclaimed& unclaimed) const override {
    const auto& [name, rows, columns, is_embedding, first_name] = module;
    if (is_embedding || !unclaimed.has(name + ".qweight")) return {};
    const auto words = [&](int64_t fields) { return ceil_div(fields * settings_.bits, 32); };
    StoredGroups stored{settings_, rows, columns, settings_.group > 0 ? settings_.group : columns};
    const int64_t groups = ceil_div(columns, stored.group);
    stored.codes =
        unclaimed.claim(name + ".qweight",
                        settings_.is_awq ? Shape{columns, words(rows)} : Shape{words(columns), rows}, "I32");
    stored.zeros = unclaimed.claim(name + ".qzeros", {groups, words(rows)}, "I32");
    stored.scales = unclaimed.claim(name + ".scales", {groups, rows});
    if (unclaimed.has(name + ".g_idx"))
      stored.group_of_input = unclaimed.claim(name + ".g_idx", {columns}, "I32");
    // AutoGPTQ gives every layer a bias, of zeros if the model has none.
    if (const StoredTensor* bias = unclaimed.find(name + ".bias");
        bias != nullptr && bias->floating_dtype()) {
      if (std::ranges::count(unclaimed.files()->read(*bias).to_floats(), 0) == rows)
        unclaimed.drop(bias->name);
    }
    return [stored, files = unclaimed.files()] { return stored.read(*files); };
  }

  Settings settings_;
};

}  // namespace

std::shared_ptr<const PackedLayout> gptq_layout(const Json& config) {
  ConfigKeys keys(config, "quantization_config.");
  Settings settings(keys);
  const std::string format = lower_case(keys.text({"checkpoint_format", "format"}).value_or("gptq"));
  require(format == "gptq" || format == "gptq_v2",
          "quantization_config.checkpoint_format '{:.40}' is not implemented; only gptq and gptq_v2 are",
          format);
  keys.only("is_marlin_format", false);
  keys.only("pack_dtype", "int32");
  for (const char* changes_maths : {"adapter", "rotation"}) keys.only(changes_maths, nullptr);
  const Json meta = config.value("meta", Json());
  const bool by_gptqmodel =
      meta.contains("quantizer") && meta["quantizer"].dump().find("gptqmodel") != std::string::npos;
  if (format == "gptq" && settings.bits != 3 && by_gptqmodel) {
    settings.word_offset = ~0U / ((1U << settings.bits) - 1);
  } else if (format == "gptq") {
    settings.zero_offset = 1;
  }
  return std::make_shared<GptqLayout>(settings);
}

std::shared_ptr<const PackedLayout> awq_layout(const Json& config) {
  ConfigKeys keys(config, "quantization_config.");
  Settings settings(keys);
  for (const char* key : {"version", "format", "checkpoint_format"}) {
    const std::string version = lower_case(keys.text({key}).value_or("gemm"));
    require(version == "gemm", "AWQ's {} '{:.40}' is not implemented; only gemm is", key, version);
  }
  require(keys.text({"backend"}) != "llm-awq", "AWQ's backend llm-awq is not implemented");
  require(settings.bits == 4, "AWQ's layout holds 4 bits, not {}", settings.bits);
  settings.is_awq = true;
  return std::make_shared<GptqLayout>(settings);
}

}  // namespace mantissa
