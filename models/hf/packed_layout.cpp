#include "models/hf/packed_layout.h"

#include <algorithm>
#include <atomic>

#include "core/codec.h"
#include "core/config_keys.h"
#include "core/named_table.h"
#include "kernels/cpu/team.h"
#include "models/hf/packing_config.h"

namespace mantissa {
namespace {

using Piece = PackedWeight::Piece;

bool have_the_same_channels(const PackedWeight& a, const PackedWeight& b) {
  return std::ranges::equal(a.pieces, b.pieces, [](const Piece& x, const Piece& y) {
    if (!x.channels.defined() || !y.channels.defined()) return x.channels.defined() == y.channels.defined();
    return std::ranges::equal(x.channels.ints(), y.channels.ints());
  });
}

// The weight of modules that run as one GEMM.
PackedWeight fused(std::vector<PackedWeight> modules, const std::string& origin) {
  if (modules.size() == 1) return modules[0];
  const PackedWeight& first = modules[0];
  const bool are_alike = std::ranges::all_of(
      modules, [&](const PackedWeight& module) { return have_the_same_channels(module, first); });
  // Channels in different orders cannot share scales, so such a layer is held as its exact values.
  for (PackedWeight& module : modules) {
    require(module.pieces[0].input == first.pieces[0].input && (are_alike || !module.pieces[0].input),
            "{} run as one GEMM, so their inputs must be quantised alike", origin);
    if (!are_alike) module = {{{module.matrix()}}};
  }
  PackedWeight whole = first;
  for (size_t index = 0; index < whole.pieces.size(); ++index) {
    std::vector<QuantizedTensor> parts;
    Piece& piece = whole.pieces[index];
    for (const PackedWeight& module : modules) {
      const Piece& own = module.pieces[index];
      parts.push_back(own.matrix);
      // The modules share their input, so it takes the widest of their static ranges, as in vLLM.
      if (own.input_multiplier.defined() && own.input_multiplier.item() < piece.input_multiplier.item())
        piece = own;
    }
    piece.matrix = stacked(parts);
  }
  return whole;
}

}  // namespace

std::shared_ptr<const PackedLayout> PackedLayout::of(const Json& config) {
  const std::string method =
      lower_case(ConfigKeys(config, "quantization_config.").text({"quant_method"}).value_or(""));
  if (method == "compressed-tensors") return std::make_shared<PackingConfig>(config);
  if (method == "fp8") return fp8_layout(config);
  if (method == "gptq") return gptq_layout(config);
  require(method == "awq",
          "quantization_config's quant_method '{:.40}' is not implemented; only compressed-tensors, fp8, "
          "gptq and awq are. Start from the model before quantising",
          method);
  return awq_layout(config);
}

PackedSource PackedLayout::claim(const StoredParameter& stored, Unclaimed& unclaimed) const {
  if (stored.parameter->shape().rank() != 2) return {};
  const std::vector<StoredModule> modules = modules_of(stored);
  const int64_t columns = stored.parameter->shape()[1];
  std::vector<PackedSource> sources;
  sources.reserve(modules.size());
  for (const auto& [name, rows] : modules)
    sources.push_back(
        claim_module({name, rows, columns, stored.layer == nullptr, modules[0].name}, unclaimed));
  if (std::ranges::all_of(sources, [](const PackedSource& source) { return !source; })) return {};
  for (size_t index = 0; index < modules.size(); ++index) {
    if (sources[index]) continue;
    sources[index] = [files = unclaimed.files(),
                      plain = unclaimed.claim(stored.parts[index].name, stored.parts[index].shape)] {
      return PackedWeight{{{QuantizedTensor::plain(files->read(plain))}}};
    };
  }
  return [sources, origin = fmt::format("{}: {} and {}", unclaimed.files()->path(), modules[0].name,
                                        modules.back().name)] {
    std::vector<PackedWeight> weights(sources.size());
    std::ranges::transform(sources, weights.begin(), [](const PackedSource& read) { return read(); });
    return fused(std::move(weights), origin);
  };
}

std::optional<KvRounding> PackedLayout::claim_kv_rounding(const std::string& attention,
                                                          Unclaimed& unclaimed) const {
  const auto name_of_scale = [&](char side) {
    for (const char* spelling : {"{0}.{1}_proj.output_scale", "{0}.{1}_proj.{1}_scale", "{0}.kv_scale"}) {
      if (std::string name = fmt::format(fmt::runtime(spelling), attention, side); unclaimed.has(name))
        return name;
    }
    return fmt::format("{}.{}_scale", attention, side);
  };
  const std::optional<ElementFormat> element = kv_element(unclaimed.has(name_of_scale('k')));
  if (!element) return {};
  for (const char* zeros :
       {".k_zero_point", ".v_zero_point", ".k_proj.output_zero_point", ".v_proj.output_zero_point"})
    unclaimed.drop(attention + zeros);
  return KvRounding{*element, unclaimed.claim_scale(name_of_scale('k')),
                    unclaimed.claim_scale(name_of_scale('v'))};
}

void set_integers(const QuantizedTensor& matrix, FunctionRef<int(int64_t, int64_t)> value) {
  const ElementFormat& element = matrix.spec.element;
  std::vector<uint32_t> codes(size_t{1} << element.width());
  for (int number = element.lowest; uint32_t & code : codes)
    code = encode(element, static_cast<float>(number++));
  std::atomic<bool> fits = true;
  matrix.codes.zero();
  cpu::parallel_for(matrix.rows, [&](int64_t row) {
    uint8_t* bytes = matrix.codes.data<uint8_t>() + row * matrix.codes.columns();
    for (int64_t column = 0; column < matrix.columns; ++column) {
      const auto index = static_cast<size_t>(value(row, column) - element.lowest);
      if (index >= codes.size()) return fits.store(false);
      const int64_t bit = column * element.bits;
      const uint32_t shifted = codes[index] << bit % 8;
      bytes[bit / 8] |= shifted & 0xFFU;
      if (shifted > 0xFFU) bytes[bit / 8 + 1] |= shifted >> 8U;
    }
  });
  require(fits, "a stored weight does not fit the {} bits that quantization_config gives it",
          element.width());
}

void copy_codes(const Tensor& from, const Tensor& to, const QuantizedTensor& matrix, uint8_t offset) {
  const int64_t bits = matrix.columns * matrix.spec.element.bits;
  to.zero();
  for (int64_t row = 0; row < matrix.rows; ++row) {
    const uint8_t* source = from.data<uint8_t>() + row * (from.bytes() / matrix.rows);
    uint8_t* target = to.data<uint8_t>() + row * (to.bytes() / matrix.rows);
    std::transform(source, source + ceil_div(bits, 8), target,
                   [offset](uint8_t byte) { return byte ^ offset; });
    if (bits % 8 != 0) target[bits / 8] &= (1U << (bits % 8)) - 1;
  }
}

}  // namespace mantissa
