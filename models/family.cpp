#include "models/family.h"

#include <algorithm>
#include <array>
#include <charconv>

namespace mantissa {

std::span<const Family> families() {
  static const std::array kFamilies{gpt2_family(),   llama_family(),   qwen2_family(), qwen3_family(),
                                    gemma3_family(), mistral_family(), phi3_family(),  smollm3_family()};
  return kFamilies;
}

bool has_window(const TransformerConfig& config) {
  for (int64_t layer = 0; layer < config.layers; ++layer) {
    if (layer_spec(config, layer).attention.window > 0) return true;
  }
  return false;
}

std::vector<int64_t> NamedParameter::rows_of_parts(size_t count) const {
  return count > 1 ? parameter->split()->sections : std::vector{parameter->shape()[0]};
}

std::vector<NamedParameter> named_parameters(const LanguageModel& model) {
  constexpr std::string_view kBlocks = "blocks.";
  static const ModuleNames kRouter{"experts.router"};
  const std::vector<ModuleNames>& modules = family_of(model.config().arch).modules;
  std::vector<NamedParameter> named;
  for (Parameter* parameter : model.parameters()) {
    std::string_view path = parameter->name();
    path.remove_prefix(model.name().empty() ? 0 : model.name().size() + 1);
    int64_t block = -1;
    if (path.starts_with(kBlocks))
      path = {std::from_chars(path.begin() + kBlocks.size(), path.end(), block).ptr + 1, path.end()};
    if (parameter->is_router()) named.push_back({parameter, &kRouter, block, false});
    // An expert's layers have the rows of the MLP's.
    if (parameter->is_in_expert()) path.remove_prefix(path.find('.', path.find('.') + 1) + 1);
    const auto row = std::ranges::find(modules, path.substr(0, path.rfind('.')), &ModuleNames::own);
    if (row != modules.end()) named.push_back({parameter, &*row, block, path.ends_with(".bias")});
  }
  return named;
}

}  // namespace mantissa
