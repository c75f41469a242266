#pragma once

// What a checkpoint holds besides the parameters: the settings, the counts of steps and samples, the loss
// scaler and the delayed scales. All of it is the same on every rank.

#include "train/checkpoint/manifest.h"
#include "train/checkpoints.h"
#include "train/trainer.h"

namespace mantissa {

// Appends to `settings` the engine's own settings that affect a run's result.
RunSettings with_engine_settings(RunSettings settings, const EngineOptions& options);
// Adds the settings that the first release did not record, with the only values that it knew.
RunSettings with_implied_settings(RunSettings stored);
RunSettings settings_of(const Manifest& manifest);
// Describes each setting that is in both lists and differs.
std::vector<std::string> changed_settings(const RunSettings& before, const RunSettings& now);

void store_progress(Trainer& trainer, const RunSettings& settings, Manifest& manifest);
// If the precision has changed, the loss scale and the delayed scales start afresh.
void restore_progress(Trainer& trainer, const Manifest& manifest);

}  // namespace mantissa
