#pragma once

// A training run's settings: a config file, with the flags laid over it.

#include "proto/train_config.pb.h"
#include "recipes/cli/command.h"

namespace mantissa::cli {

using proto::TrainConfig;

// A flag for every field, each of which sets it in `given`.
std::vector<Flag> train_flags(TrainConfig& given);

// `file` may be empty. A list given by flags replaces the file's.
TrainConfig merged_config(const std::string& file, const TrainConfig& flags);

// With the defaults spelled out and paths absolute, and without `out`, so that it runs again from anywhere.
std::string config_to_repeat(TrainConfig config);

}  // namespace mantissa::cli
