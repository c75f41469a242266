#pragma once

#include "cli/command.h"
#include "models/model_folder.h"
#include "quant/compress.h"

namespace mantissa::cli {

// The flags with which `quantize` chooses each layer's format.
struct FormatFlags {
  std::string format, scale_rule;
  std::optional<int64_t> group_size;
  bool asymmetric = false;
  std::string activations, activation_scale, head;
  std::vector<std::string> exclude;

  void add_to(std::vector<Flag>& flags);
  // Returns each layer's format. Unset flags follow the model's QAT formats, if those use the requested
  // element format, and otherwise the method's defaults.
  LayerFormats resolve(const ModelFolder& folder, const LanguageModel& model,
                       const CompressOptions& options) const;
  std::optional<LayerFormat> head_format() const;
};

}  // namespace mantissa::cli
