#pragma once

#include "analysis/estimates/workload.h"
#include "data/windows.h"
#include "models/draft_heads.h"
#include "models/lora.h"
#include "models/model_folder.h"
#include "workflows/config.h"
#include "workflows/train.h"

namespace mantissa {

// The setting under which a LoRA run records its base model.
constexpr const char* kFrozenBase = "the frozen base";

// As in "llama, 4 layers, width 128, context 64; 834,304 parameters".
std::string describe_shape(const TransformerConfig& model, int64_t context);

// A validated config, in the library's option types. Making one allocates no model and reads no data.
struct RunPlan {
  // `init` is the config's model folder, if the caller has opened it already.
  RunPlan(const TrainConfig& config, int64_t ranks, Device device, const ModelFolder* init = nullptr);

  // The model with its starting weights and adapters, none of which are allocated yet.
  std::unique_ptr<LanguageModel> make_model() const;
  estimates::Workload workload() const;
  // The model's and the schedule's settings that must not change on a resume.
  RunSettings settings(const TrainConfig& config) const;

  int64_t ranks;
  std::optional<ModelFolder> folder;  // of `init`, or the one that stands for `tokenizer`
  std::optional<ModelFolder> teacher;
  TransformerConfig model;
  RunOptions run;
  WindowOptions windows;
  std::optional<LoraOptions> lora;
  // If set, the run trains this head instead of the model. Its vocabulary has the right size, and the data
  // decides which tokens it holds.
  std::optional<DraftConfig> draft;
};

}  // namespace mantissa
