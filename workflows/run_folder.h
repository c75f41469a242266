#pragma once

#include "analysis/run_history.h"
#include "train/spike_detector.h"
#include "workflows/run_log.h"

namespace mantissa {

constexpr const char* kConfigFile = "config.textproto";
constexpr const char* kProfileFile = "profile.json";

// Throws if an `out` that should name a folder is an existing file.
void require_no_file(const std::filesystem::path& out);

// A training run's output folder: whose it is, its history, and what is set aside when it goes back. Only
// rank 0 creates this object, with the folder locked.
class RunFolder {
 public:
  // Where a job starts to train, or starts again after a rollback.
  struct Beginning {
    bool goes_back = false;  // whether what the folder holds of later steps is set aside
    bool is_rollback = false;
    int64_t skipped_samples = 0;
    int64_t step = 0;
    RunSettings settings{}, checkpoint_settings{};
    std::string config{};
  };

  // What every rank needs to know of the steps before.
  struct Past {
    static Past from_text(const std::string& text);
    std::string to_text() const;

    int64_t skipped_samples = 0;                  // before the next step
    int64_t rollbacks = 0, latest_rollback = -1;  // their count, and the step that the last one went back to
    int64_t latest_spike = -1;                    // of those that were not rolled back
    std::vector<int64_t> spikes{};
    std::vector<SpikeDetector::Reading> readings{};  // the first, and the latest ones
  };

  static bool holds_a_run(const std::filesystem::path& path);
  // Throws if training there would overwrite anything but, with `resume`, a run's own files. `path` may be
  // empty.
  static void require_usable(const std::filesystem::path& path, bool resume);
  // Returns `out`, or else the next free runs/NNN, which rank 0 creates. All ranks must call it.
  static std::filesystem::path chosen(const Communicator& ranks, const std::filesystem::path& out);

  static std::filesystem::path model_in(const std::filesystem::path& run) { return run / "model"; }
  static std::filesystem::path adapter_in(const std::filesystem::path& run) { return run / "adapter"; }
  static std::filesystem::path draft_in(const std::filesystem::path& run) { return run / "draft"; }

  // Finishes going back, if a job was killed while it did so.
  explicit RunFolder(std::filesystem::path path);

  bool has_other_settings(const RunSettings& settings) const;
  // Says why starting from step 0 would lose a finished run, such as "another `lr`". Empty if it would not.
  std::string obstacle_to_restart(const RunSettings& settings, const std::string& config,
                                  int64_t steps) const;
  // Records the beginning in the history, and drops what the logs hold of later steps.
  Past begin(const Beginning& beginning);

  void record_spike(const Spike& spike, const std::vector<LayerStats>& layers,
                    const std::map<std::string, Tensor>& operands);
  void record_divergence(const std::string& reason);
  void finish(const RunSummary& summary);

  analysis::RunHistory history;
  std::optional<RunLog> log;  // opened by `begin`

 private:
  void add_phase(const Beginning& beginning);
  void prepare_to_set_aside(int64_t after_step);
  void finish_setting_aside();

  std::filesystem::path path_;
};

}  // namespace mantissa
