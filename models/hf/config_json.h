#pragma once

// Reads and writes `transformers`' config.json. The reader accepts the key names of its versions 2 to 5.

#include <filesystem>
#include <string>
#include <vector>

#include "core/dtype.h"
#include "models/hf/packing_config.h"
#include "models/model_folder.h"

namespace mantissa {

struct ParsedConfig {
  TransformerConfig config;
  std::string other_settings;  // the keys that were not read, as a JSON object
  std::vector<std::string> notes;
  std::vector<std::string> training_notes{};
  std::shared_ptr<const PackedLayout> packing{};  // null unless the model is quantised
  LayerFormats qat_formats{};
  bool has_qat_scales = false;
  bool reads_bytes = false;  // whether Mantissa made the model without a tokenizer
};

// Throws, naming the setting, if a setting changes the model's maths and is not implemented.
ParsedConfig read_config_json(const std::filesystem::path& path);

const char* torch_name_of(DType dtype);

// Returns the text of config.json. `packing` is its quantization_config, or null if there is none.
std::string config_json(const TransformerConfig& config, const SaveOptions& options, const Json& packing,
                        bool has_qat_scales);

}  // namespace mantissa
