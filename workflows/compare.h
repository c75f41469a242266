#pragma once

// The whole of `mantissa compare` for any model.

#include <array>
#include <memory>

#include "workflows/train.h"

namespace mantissa {

// Makes a fresh task for the run with these options. Its data order should follow `options.engine.seed`.
using TaskFactory = std::function<std::unique_ptr<TrainingTask>(const RunOptions& options)>;

// How long a variant trains, beside the one that has the same values.
enum class Length : uint8_t { usual, half, twice };

// One set of settings under which the precisions are compared.
struct Variant {
  RunSettings
      values{};      // what sets it apart, such as {{"lr", "0.003"}}; the name "lr" also gives the best rates
  RunOptions run{};  // as `CompareOptions::run`, but its `out` is not read
  TaskFactory make_task{};              // by default the comparison's
  std::vector<Precision> precisions{};  // by default the comparison's, and otherwise with the same names
  // A variant of another length trains only the baseline. A pair of them, after the usual one, gives each
  // gap's cost in tokens.
  Length length = Length::usual;
};

struct CompareOptions {
  std::vector<Precision> precisions;  // each with its own name; the first is the baseline
  int64_t seeds = 3;
  std::optional<double> within{};  // the largest gap that is acceptable, in percent
  // What all runs share. Its `out` is the comparison's folder, and each run gets its own precision and seed.
  RunOptions run{};
  // Further settings that must stay the same when runs are added to the folder, although a single run may
  // change them.
  RunSettings settings{};
  std::string config{};  // as in `TrainingTask`, for the whole comparison
  int64_t first_seed = 1;
  // Stops before `seeds` once every gap's interval is within ± this many points, but never before eight
  // seeds.
  std::optional<double> until_interval{};
  // How many runs go side by side, each on its share of the ranks. A single rank forks instead, and shares
  // out its threads; the factory and the observer are then called in those processes.
  int64_t jobs = 1;
  std::vector<Variant> variants{};  // if empty, `run` is the only one
};

// Hears of the comparison, and of what happens in each of its runs.
class CompareObserver : public RunObserver {
 public:
  // The settings are valid, and the folder is this job's.
  virtual void on_comparison_start() {}
  // `number` counts from 1 over all `runs`, including those that the folder held already.
  virtual void on_run_start(const std::string& /*name*/, int64_t /*seed*/, int64_t /*number*/,
                            int64_t /*runs*/) {}
  virtual void on_run_end(const RunSummary& /*summary*/) {}
  virtual void on_run_diverged(const Diverged& /*reason*/) {}
};

struct PrecisionResult {
  std::string name;
  std::vector<double> val_losses;         // by seed; NaN for a run that diverged or is unfinished
  std::map<std::string, double> metrics;  // means over the seeds
  double gap_percent = NAN;
  std::optional<std::array<double, 2>> interval_percent;  // 95%; empty with fewer than two seeds
  RunSettings values{};                                   // its variant's
};

// Only rank 0's has more than the folder.
struct CompareResults {
  std::filesystem::path folder;
  std::vector<PrecisionResult> precisions{};
  std::string table{};  // as the command prints it, with its notes
};

// Trains every precision with each seed, and writes compare.json and the reports. It continues
// whatever the folder holds of the same comparison. All ranks must call it.
CompareResults compare(const World& world, const TaskFactory& make_task, const CompareOptions& options,
                       CompareObserver& observer);
CompareResults compare(const World& world, const TaskFactory& make_task, const CompareOptions& options);

}  // namespace mantissa
