#pragma once

// The flags that set a config's fields.

#include "cli/command.h"
#include "train/checkpoints.h"
#include "workflows/config.h"

namespace mantissa::cli {

// Makes the flag that sets this field of `given`.
Flag config_flag(std::string_view field, TrainConfig& given);
// Makes the flags for every field that `train` reads.
std::vector<Flag> train_flags(TrainConfig& given);
// A config with one value for each of its varied flags.
struct Combination {
  RunSettings values;  // by the flags' names, without their dashes
  TrainConfig config;
};

// Every combination of the values in the config's `vary`, with the last list's changing fastest. Without that
// field, it is the config alone.
std::vector<Combination> combinations_of(const TrainConfig& config);

// Adds --data, and the flags that say how it is read.
void add_data_flags(std::vector<Flag>& flags, TrainConfig& given, const char* group = "Data");

// Parses --device. Returns nothing for "auto".
std::optional<Device> device_named(std::string_view name);
// Applies --device and --threads. All ranks must call it.
Device choose_hardware(const World& world, const TrainConfig& config);

// Adds the flags with which `eval` and `generate` choose a precision and the hardware.
void add_inference_flags(std::vector<Flag>& flags, std::string& precision, std::string& config_file,
                         TrainConfig& given);

}  // namespace mantissa::cli
