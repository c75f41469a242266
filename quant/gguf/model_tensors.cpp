#include "quant/gguf/model_tensors.h"

#include <algorithm>
#include <numeric>

#include "autograd/ops.h"
#include "core/check.h"
#include "core/named_table.h"
#include "models/family.h"

namespace mantissa::gguf {
namespace {

constexpr auto kMixes = std::to_array<Mix>({{"f32", Type::f32, 0},
                                            {"f16", Type::f16, 1},
                                            {"bf16", Type::bf16, 32},
                                            {"q8_0", Type::q8_0, 7},
                                            {"q4_0", Type::q4_0, 2},
                                            {"q4_1", Type::q4_1, 3},
                                            {"mxfp4", Type::mxfp4, 38},
                                            {"q3_k_m", Type::q3_k, 12},
                                            {"q4_k_m", Type::q4_k, 15},
                                            {"q5_k_m", Type::q5_k, 17},
                                            {"q6_k", Type::q6_k, 18}});

std::vector<int32_t> run_of(int64_t first, int64_t count) {
  std::vector<int32_t> rows(count);
  std::iota(rows.begin(), rows.end(), first);
  return rows;
}

// Reorders each head's rows from two halves to adjacent pairs.
std::vector<int32_t> interleaved(const std::vector<int32_t>& rows, int64_t head) {
  std::vector<int32_t> out(rows.size());
  for (int64_t row = 0; row < std::ssize(rows); ++row)
    out[row] = rows[row / head * head + row % head / 2 + row % 2 * head / 2];
  return out;
}

// Whether a block gets more bits: the first and last eighth of the blocks do, and every third in between.
bool is_sensitive(int64_t block, int64_t blocks) {
  return block < blocks / 8 || block >= 7 * blocks / 8 || (block - blocks / 8) % 3 == 2;
}

}  // namespace

std::string ModelTensor::name() const {
  return fmt::format("{}{}.{}", block < 0 ? "" : fmt::format("blk.{}.", block), role,
                     is_bias ? "bias" : "weight");
}

Tensor ModelTensor::value() const {
  const Tensor own = parameter->value().to(Device::cpu);
  return offset == 0 && factor == 1 ? own : ((Var(own) + offset) * factor).value();
}

std::vector<ModelTensor> tensors_of(LanguageModel& model) {
  const TransformerConfig& config = model.config();
  const GgufFamily& family = family_of(config.arch).gguf;
  const LayerSpec spec = layer_spec(config, 0);
  std::vector<NamedParameter> parameters = named_parameters(model);
  std::ranges::stable_sort(parameters, {},
                           [](const NamedParameter& named) { return std::pair(named.block, named.names); });
  std::vector<ModelTensor> tensors;
  for (const NamedParameter& named : parameters) {
    int64_t first = 0;
    for (size_t part = 0; const int64_t count : named.rows_of_parts(named.names->gguf.size())) {
      const std::string role(named.names->gguf[part++]);
      std::vector<int32_t> rows = run_of(std::exchange(first, first + count), count);
      if (family.interleaves_rope && (role == "attn_q" || role == "attn_k"))
        rows = interleaved(rows, config.attention_heads().size);
      ModelTensor& tensor = tensors.emplace_back(
          ModelTensor{role, named.block, named.is_bias, named.parameter, std::move(rows)});
      if (spec.norm.zero_centered_gain && role.ends_with("_norm")) tensor.offset = 1;
      // The queries' gains make up for a scale of the scores that llama.cpp cannot be told.
      if (role == "attn_q_norm" && family.score_scale != nullptr)
        tensor.factor = spec.attention.scale.value_or(1) / static_cast<float>(family.score_scale(config));
    }
  }
  return tensors;
}

const Mix& Mix::named(std::string_view name) { return row_named(kMixes, name, "`gguf` type"); }

Type Mix::type_for(const ModelTensor& tensor, const TransformerConfig& config) const {
  const std::string role = tensor.role == "attn_qkv" ? "attn_v" : tensor.role;
  if (tensor.shape().rank() == 1 || role == "position_embd") return Type::f32;
  if (describe(main).part_values == 0 || main == Type::q8_0) return main;
  if (main == Type::mxfp4 && tensor.block < 0) return Type::q8_0;
  if (role == (config.is_tied() ? "token_embd" : "output")) return Type::q6_k;
  if (main == Type::q3_k) {
    if ((role == "attn_v" && tensor.block < 2) || (role == "ffn_down" && tensor.block < config.layers / 16))
      return Type::q5_k;
    if (role == "attn_v" || role == "attn_output" || role == "ffn_down") return Type::q4_k;
  }
  if ((main == Type::q4_k || main == Type::q5_k) && (role == "attn_v" || role == "ffn_down") &&
      is_sensitive(tensor.block, config.layers))
    return Type::q6_k;
  return main;
}

}  // namespace mantissa::gguf
