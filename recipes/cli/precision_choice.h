#pragma once

// From the names that users give to precisions: the presets, and a config's own recipes.

#include "autograd/precision.h"
#include "recipes/cli/train_config.h"

namespace mantissa::cli {

// All that the config defines. Throws if one contradicts itself, used or not.
std::vector<Precision> recipes_in(const TrainConfig& config);

// With the config's --scale-rule and --exclude.
Precision precision_named(std::string_view name, const TrainConfig& config);

// Those of --precisions, which must all differ.
std::vector<Precision> precisions_listed(const TrainConfig& config);

// For a model that is trained already: every switch at a step has been made.
Precision after_last_switch(Precision precision);

}  // namespace mantissa::cli
