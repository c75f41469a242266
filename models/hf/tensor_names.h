#pragma once

// Maps a transformer's parameters to the tensors in `transformers`' weight files.

#include <string>
#include <vector>

#include "models/language_model.h"

namespace mantissa {

constexpr const char* kHeadName = "lm_head.weight";

struct StoredPart {
  std::string name;
  Shape shape;  // as stored

  std::string module() const { return name.substr(0, name.rfind('.')); }
};

// A parameter is its stored parts concatenated along the first axis, or the transpose of its only part.
struct StoredParameter {
  Parameter* parameter;
  std::vector<StoredPart> parts;
  bool transposed = false;
  Linear* layer = nullptr;  // set if the parameter is a linear layer's weight
  int64_t block = -1;       // −1 outside the blocks
  // For a router or an expert: the other tensor that may hold it, with a leading axis for the experts.
  std::string stacked{};
};

// A range of a layer's rows that the file stores as a separate module, such as the q_proj rows of `qkv`.
struct StoredModule {
  std::string name;
  int64_t rows;
};

std::vector<StoredParameter> stored_parameters(LanguageModel& model);
std::vector<StoredModule> modules_of(const StoredParameter& stored);
// The parameter's whole FP32 value, with its layer's LoRA adapter merged in.
Tensor merged_value(const StoredParameter& stored);

// Drops what wrappers put before a name, such as "transformer.", "language_model.model." and "_orig_mod.".
std::string without_prefixes(std::string name);
// Whether the tensor is for images, or is an attention mask or a RoPE frequency table. Older versions of
// `transformers` saved the last two, although they follow from the config.
bool is_unused_tensor(const std::string& name);

}  // namespace mantissa
