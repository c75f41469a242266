#pragma once

// `transformers`' config.json, in the spellings of its versions 2 to 5.

#include <filesystem>
#include <string>
#include <vector>

#include "core/dtype.h"
#include "nn/transformer_config.h"

namespace mantissa {

struct ParsedConfig {
  TransformerConfig config;
  std::string other_settings;  // a JSON object
  std::vector<std::string> notes;
};

// A setting that changes the maths and is not implemented is an error that names it.
ParsedConfig read_config_json(const std::filesystem::path& path);

std::string config_json(const TransformerConfig& config, DType dtype, const std::string& other_settings);

}  // namespace mantissa
