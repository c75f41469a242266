#pragma once

// The whole of `mantissa train` for any model: the loop, validation, logs, checkpoints, spikes and the
// report.

#include <filesystem>
#include <map>
#include <optional>

#include "train/checkpoints.h"
#include "train/spike.h"

namespace mantissa {

// A model with its data and loss.
class TrainingTask : NonCopyable {
 public:
  virtual ~TrainingTask() = default;

  virtual Module& model() = 0;
  // The batch that starts at this sample of the run. It must depend on nothing else, so that resuming is
  // exact.
  virtual Batch batch_from(int64_t sample) = 0;
  // Like a `LossFunction`, it should have no side effects.
  virtual Loss loss(const Batch& batch) = 0;
  virtual Batches validation() = 0;

  // If every batch has one size, and sample n of the run is the same in any batch, override these two as
  // well. Each rank then reads only its share of a step's samples.
  virtual int64_t batch_size() { return 0; }
  virtual Batch samples_from(int64_t sample, int64_t count) { return batch_from(sample).slice(0, count); }

  // Further means to measure at each validation, such as accuracy. They are logged as "val_NAME".
  virtual std::map<std::string, LossFunction> metrics() { return {}; }
  // Whatever affects the result and the engine does not know, such as the data. A resume refuses changes to
  // it.
  virtual RunSettings settings() { return {}; }
  // Labels and texts for the report's introduction.
  virtual std::vector<std::pair<std::string, std::string>> describe();
  // Says where a sample of the run comes from, for the verdict on a spike.
  virtual std::string locate(int64_t /*sample*/) { return {}; }
  // Writes the trained model into the run's folder, by default as model/model.safetensors. All ranks call it.
  virtual void save(const World& world, const std::filesystem::path& run);
  // The config from which the command line can repeat the run. A task of your own has none.
  virtual std::string config() { return {}; }
};

enum class OnSpike : uint8_t { warn, rollback };

// Each field has the meaning of `mantissa train`'s flag of that name.
struct RunOptions {
  int64_t steps = 2000;
  EngineOptions engine{};
  std::filesystem::path out{};  // by default the next free runs/NNN
  int64_t eval_every = 0;
  CheckpointOptions checkpoints{};  // the run sets `in_background` and `on_note` itself
  bool blocking_saves = false;

  bool resume = false;
  std::optional<int64_t> from_step{};
  int64_t skip_batches = 0;

  int64_t monitor = 0;
  OnSpike on_spike = OnSpike::warn;
  int64_t max_rollbacks = 5;
  bool save_operands = false;
  bool report = false;
  bool profile = false;

  void validate() const;
};

struct Validation {
  Evaluation loss;
  std::map<std::string, double> metrics;
};

// Hears what happens in a run, which prints nothing itself. Every rank's observer is called, but notes reach
// only rank 0.
class RunObserver {
 public:
  virtual ~RunObserver() = default;

  // The engine is ready, and nothing has been written yet.
  virtual void on_start(const Engine& /*engine*/) {}
  // On a GPU, this comes while the next step runs. After a rollback, the steps start again from its
  // checkpoint.
  virtual void on_step(const StepReport& /*report*/) {}
  virtual void on_validation(int64_t /*step*/, const Validation& /*validation*/) {}
  // A spike is announced at once, and again when it has a verdict.
  virtual void on_spike(const Spike& /*spike*/) {}
  virtual void on_verdict(const Spike& /*spike*/) {}
  virtual void on_note(const std::string& /*note*/) {}
  // Asked after each step. If any rank says so, the run saves a checkpoint and returns.
  virtual bool should_stop() { return false; }
};

struct RunSummary {
  std::filesystem::path folder;
  bool stopped = false;  // by the observer; of the fields below, only `steps` is then set
  int64_t steps = 0;
  std::string precision;
  Device device = Device::cpu;
  int64_t parameters = 0;
  int ranks = 1;
  double val_loss = NAN;
  std::map<std::string, double> metrics;
  std::vector<int64_t> spikes;  // their steps, including those that were rolled back
  int64_t skipped_steps = 0;
  int64_t peak_bytes_per_rank = 0;
  double median_step_ms = NAN, tokens_per_s = NAN;  // on rank 0 only
  std::string cuda_graph;                           // as `Engine::describe_cuda_graph` says

  // The text of summary.json, on one line if `indent` is negative.
  std::string json(int indent) const;
};

// All ranks must call it. Bad settings throw before anything is written. If the run diverges, it records why
// and throws `Diverged`.
RunSummary train(const World& world, TrainingTask& task, const RunOptions& options, RunObserver& observer);
RunSummary train(const World& world, TrainingTask& task, const RunOptions& options);

}  // namespace mantissa
