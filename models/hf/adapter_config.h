#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "core/config_keys.h"
#include "tokenizer/pattern.h"

namespace mantissa {

constexpr const char* kAdapterConfigFile = "adapter_config.json";
constexpr const char* kAdapterWeightsStem = "adapter_model";
constexpr int64_t kMaxAdapterRank = 4096;

// PEFT's adapter_config.json. Its questions take a module's name as PEFT spells it.
class AdapterConfig {
 public:
  // Throws, naming the setting, for a variant of LoRA that is not implemented.
  explicit AdapterConfig(const std::filesystem::path& path);

  // Whether the module has a LoRA pair. Empty if the config names no targets.
  std::optional<bool> targets(const std::string& module, int64_t block, bool is_block_linear) const;
  // Whether the module was trained in full, as one of modules_to_save or inside one.
  bool saves(const std::string& module) const { return saved_.contains_or_holds(module); }
  int64_t rank_of(const std::string& module) const;
  double scale_of(const std::string& module) const;
  // The rows of an embedding or a head that were trained.
  std::vector<int64_t> trained_tokens(const std::string& module, bool is_input_embedding) const;

  bool uses_dora = false, has_lora_bias = false, keeps_head_tied = false;
  std::string trained_biases;  // none, all or lora_only

 private:
  // A regular expression for whole names, or a list of their last parts.
  struct Modules {
    Modules() = default;
    Modules(const Json& value, const char* key);

    bool contains(const std::string& module) const;
    bool contains_or_holds(std::string module) const;

    std::optional<Pattern> pattern;
    std::vector<std::string> endings;
  };

  // A default, and other values for the modules that a pattern matches. The first match wins.
  struct ByModule {
    double of(const std::string& module) const;

    double usual = 8;
    std::vector<std::pair<Pattern, double>> exceptions;
  };

  void read(ConfigKeys keys, const std::string& text);

  Json target_value_, blocks_, tokens_;
  Modules targets_, excluded_, saved_;
  ByModule ranks_, alphas_;
  bool is_rank_stabilised_ = false;
};

}  // namespace mantissa
