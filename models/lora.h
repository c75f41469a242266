#pragma once

// Low-rank adapters (LoRA) on a frozen transformer, saved and loaded in PEFT's folder format.

#include <filesystem>

#include "models/transformer.h"

namespace mantissa {

class Communicator;  // a `World` converts to this

struct LoraOptions {
  int64_t rank = 16;
  // The adapter's output is scaled by alpha / rank. The default is twice the rank.
  std::optional<double> alpha{};
  // Patterns such as "*.qkv". An empty list selects all linear layers of the blocks.
  std::vector<std::string> layers{};
  // The format in which the blocks' frozen linear weights are held. "nf4-dq" gives QLoRA.
  std::optional<QuantSpec> base_format{};

  void validate() const;
};

// Freezes the model and adds an adapter to each chosen layer. `save_model` merges adapters into the weights.
void add_lora(LanguageModel& model, const LoraOptions& options = {});

// Writes adapter_config.json and adapter_model.safetensors. All ranks must call it.
void save_adapter(const Communicator& ranks, LanguageModel& model, const std::filesystem::path& folder,
                  const std::string& base_model = "");
// Like `add_lora`, but takes the settings and weights from a PEFT folder. Whatever is not a plain pair on a
// block's linear layer is merged into the weights, so `save_model` keeps it and `save_adapter` does not. An
// adapter that adds tokens or unties the head needs `ModelFolder::with_adapter`.
void load_adapter(LanguageModel& model, const std::filesystem::path& folder);

}  // namespace mantissa
