#pragma once
// How a quantised folder stores its layers. Each quant_method of config.json has a subclass.

#include <nlohmann/json_fwd.hpp>

#include "core/function_ref.h"
#include "models/hf/tensor_names.h"
#include "models/hf/unclaimed.h"
#include "precision/packed_weight.h"

namespace mantissa {

// Reads a weight, on the CPU, when it is called.
using PackedSource = std::function<PackedWeight()>;

struct StoredMatrix {
  std::string name;  // of the module
  int64_t rows, columns;
  bool is_embedding;
  std::string first_name;  // of the first module that runs in one GEMM with this one
};

class PackedLayout {
 public:
  // Throws, naming the setting, if a setting of this quantization_config is not implemented.
  static std::shared_ptr<const PackedLayout> of(const nlohmann::json& config);

  virtual ~PackedLayout() = default;

  // Checks the names, types and shapes of a matrix's tensors at once. Returns null if it is not quantised.
  PackedSource claim(const StoredParameter& stored, Unclaimed& unclaimed) const;

  // The rounding of the keys and values of the attention module with this name, if there is any.
  std::optional<KvRounding> claim_kv_rounding(const std::string& attention, Unclaimed& unclaimed) const;

 protected:
  virtual PackedSource claim_module(const StoredMatrix& module, Unclaimed& unclaimed) const = 0;
  // The cache's element, if it is quantised. Some methods say so only by having scales for it.
  virtual std::optional<ElementFormat> kv_element(bool /*has_scales*/) const { return {}; }
};

std::shared_ptr<const PackedLayout> fp8_layout(const nlohmann::json& config);
std::shared_ptr<const PackedLayout> gptq_layout(const nlohmann::json& config);
std::shared_ptr<const PackedLayout> awq_layout(const nlohmann::json& config);

// A little-endian stream of `bits`-wide fields in 32-bit words, which lie `stride` words apart.
struct BitFields {
  int at(int64_t index) const {
    const int64_t first = index * bits;
    uint64_t both = words[first / 32 * stride];
    if (first % 32 + bits > 32) both |= uint64_t{words[(first / 32 + 1) * stride]} << 32;
    return static_cast<int>(both >> first % 32 & ((1U << bits) - 1));
  }

  const uint32_t* words;
  int64_t stride;
  int bits;
};

// Writes the codes of a matrix of integers. Several threads call `value` at once.
void set_integers(const QuantizedTensor& matrix, FunctionRef<int(int64_t row, int64_t column)> value);

// Copies each row's bytes, XORed with `offset`, and zeroes the padding of the destination's rows.
void copy_codes(const Tensor& from, const Tensor& to, const QuantizedTensor& matrix, uint8_t offset = 0);

}  // namespace mantissa
