#pragma once

#include "cli/command.h"
#include "cli/status.h"
#include "workflows/config.h"

namespace mantissa::cli {

// The flags with which `quantize` and `export` choose their calibration text.
struct CalibrationFlags {
  TrainConfig config;  // only its data fields are set
  std::optional<int64_t> context, tokens;

  std::vector<std::string> paths() const { return {config.data().begin(), config.data().end()}; }
  void add_to(std::vector<Flag>& flags);
  // Call it if there is no calibration.
  void note_idle(Status& status) const;
  struct Windows {
    Batches calibration;  // spread evenly over the data
    // A few thousand tokens with their targets, from between the calibration's windows if the data is long
    // enough.
    Batches trial;
  };
  // Calibration will hold `streams` copies of the residual stream. With 0, there are only the trial's
  // windows.
  Windows open(const ModelFolder& folder, Device device, Status& status, int64_t streams = 1) const;
};

}  // namespace mantissa::cli
