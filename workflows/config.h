#pragma once

// A training run's settings, in Protobuf's text format.

#include <filesystem>
#include <map>

#include "core/function_ref.h"
#include "workflows/proto/train_config.pb.h"

namespace mantissa {

using proto::TrainConfig;

constexpr int64_t kMaxConfigBytes = int64_t{16} << 20;

// The `data_format` of the first release, which took a .bin file as ids and any other file as text.
constexpr const char* kLegacyDataFormat = "legacy";

// A list in `overrides` replaces the config's list, and is not appended to it.
TrainConfig overridden(TrainConfig config, const TrainConfig& overrides);

// A config file, overridden by other settings.
class ConfigFile {
 public:
  // `file` may be empty.
  explicit ConfigFile(const std::string& file, const TrainConfig& overrides = {});

  const TrainConfig& config() const { return config_; }
  // Runs `work`. If it throws before it sets `has_started`, the error also says on which lines the file sets
  // the settings and values that it names.
  void locating_errors(FunctionRef<void(bool& has_started)> work) const;

 private:
  std::string with_lines(const std::string& message) const;

  std::string file_;
  TrainConfig config_;
  std::map<std::string, int> lines_;  // each field's line number in the file
};

// `origin` names the text in errors.
TrainConfig parse_config(const std::string& text, const std::string& origin = "the stored config");

// The field's value as text, or its default if it is unset.
std::string text_of(const TrainConfig& config, const google::protobuf::FieldDescriptor& field);

// Returns a config that repeats this run from any directory: defaults are spelled out, paths are absolute,
// and `out` is left out.
std::string config_to_repeat(const TrainConfig& config);

// Names the settings that affect training and differ between two configs.
std::vector<std::string> settings_that_differ(const TrainConfig& earlier, const TrainConfig& asked);

}  // namespace mantissa
