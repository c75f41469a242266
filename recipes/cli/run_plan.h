#pragma once

#include "nn/model_folder.h"
#include "parallel/engine.h"
#include "recipes/cli/train_config.h"
#include "recipes/data/windows.h"

namespace mantissa::cli {

// A config, checked and turned into the library's terms. Making one allocates no model and reads no data.
struct RunPlan {
  RunPlan(const TrainConfig& config, const World& world, Device device);

  std::optional<ModelFolder> folder;
  TransformerConfig model;
  EngineOptions engine;
  WindowOptions windows;
};

}  // namespace mantissa::cli
