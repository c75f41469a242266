#pragma once

#include <string>
#include <vector>

#include "models/language_model.h"
#include "quant/gguf/block_types.h"

namespace mantissa::gguf {

// One GGUF tensor: some rows of a matrix parameter, or elements of a vector, with llama.cpp's name for them.
struct ModelTensor {
  std::string role;  // such as "attn_q"
  int64_t block;     // −1 outside the blocks
  bool is_bias;
  Parameter* parameter;
  std::vector<int32_t> rows;

  // llama.cpp's value is (ours + offset) × factor.
  float offset = 0, factor = 1;

  std::string name() const;
  // The whole parameter on the CPU, as llama.cpp needs it.
  Tensor value() const;
  Shape shape() const { return parameter->shape().with(0, std::ssize(rows)); }
};

std::vector<ModelTensor> tensors_of(LanguageModel& model);

// A file type that a user can name: one main tensor type, with more bits where llama.cpp uses more.
struct Mix {
  std::string_view name;
  Type main;
  int64_t file_type;

  static const Mix& named(std::string_view name);
  // The type that the mix gives to `tensor`. The caller must check that its blocks divide the row length.
  Type type_for(const ModelTensor& tensor, const TransformerConfig& config) const;
};

}  // namespace mantissa::gguf
