#pragma once

#include "parallel/engine.h"
#include "recipes/cli/event_file.h"

namespace mantissa::cli {

struct RunSummary {
  std::string precision;
  Device device = Device::cpu;
  int64_t parameters = 0;
  int64_t steps = 0;
  int ranks = 1;
  double val_loss = 0;
  double median_step_ms = 0;
  double tokens_per_s = 0;
  int64_t skipped_steps = 0;
  int64_t peak_bytes_per_rank = 0;

  std::string json(int indent) const;
};

// What a training run leaves behind. Only the first rank has one.
class RunFolder {
 public:
  // Throws if the folder holds a run already, or cannot be one.
  static void require_unused(const std::filesystem::path& path);

  // An empty path means the next free runs/NNN.
  RunFolder(const std::filesystem::path& path, const std::string& config);

  const std::filesystem::path& path() const { return path_; }
  std::filesystem::path model_path() const { return path_ / "model"; }

  void log_step(const StepReport& report, double step_ms, double tokens_per_s);
  void log_validation(int64_t step, const Evaluation& validation);
  void finish(const RunSummary& summary);

 private:
  std::filesystem::path path_;
  File metrics_;
  EventFile events_;
};

}  // namespace mantissa::cli
