#pragma once

// Where a transformer's parameters stand in `transformers`' files.

#include <string>
#include <vector>

#include "nn/transformer.h"

namespace mantissa {

constexpr const char* kHeadName = "lm_head.weight";

struct StoredPart {
  std::string name;
  Shape shape;  // as stored
};

// A parameter is its parts stacked along the first axis, or the transpose of its only one.
struct StoredParameter {
  Parameter* parameter;
  std::vector<StoredPart> parts;
  bool transposed = false;
};

std::vector<StoredParameter> stored_parameters(Transformer& model);

// Drops what wrappers put before a name: "transformer.", "model.", "module." and "_orig_mod.".
std::string without_prefixes(std::string name);
// Masks and RoPE frequencies, which older versions saved although they follow from the config.
bool is_leftover_buffer(const std::string& name);

}  // namespace mantissa
