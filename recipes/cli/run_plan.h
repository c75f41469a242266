#pragma once

#include "nn/lora.h"
#include "nn/model_folder.h"
#include "parallel/checkpoints.h"
#include "recipes/cli/train_config.h"
#include "recipes/data/windows.h"
#include "recipes/estimates/workload.h"

namespace mantissa::cli {

// A config, checked and turned into the library's terms. Making one allocates no model and reads no data.
struct RunPlan {
  RunPlan(const TrainConfig& config, int64_t ranks, Device device);

  estimates::Workload workload() const;
  // What a resume must not change, beside the engine's own.
  RunSettings settings(const TrainConfig& config, const Corpus& training) const;

  int64_t ranks;
  std::optional<ModelFolder> folder;
  TransformerConfig model;
  EngineOptions engine;
  WindowOptions windows;
  std::optional<LoraOptions> lora;
};

}  // namespace mantissa::cli
