#pragma once

#include <optional>

#include "autograd/forward_context.h"
#include "optim/grid_settling.h"
#include "optim/optimizer.h"
#include "optim/step_control.h"
#include "parallel/model_shards.h"
#include "train/engine_options.h"
#include "train/expert_loads.h"
#include "train/pass_runner.h"
#include "train/step_graph.h"
#include "train/step_report.h"

namespace mantissa {

class Engine;
class Monitor;

// What to watch for in a step.
struct StepWatch {
  kernels::SpikeLimits limits{};
  Monitor* monitor = nullptr;
};

// The implementation of `Engine`: the sequence of work in a training step and in an evaluation.
class Trainer : NonCopyable {
 public:
  Trainer(const World& world, Module& model, const EngineOptions& options, Device device);

  static Trainer& of(Engine& engine);

  StepReport step(const HeldBatch& batch, const LossFunction& loss, const StepWatch& watch = {});
  // Whether the step passed its limits, or came after one that did. Reading that waits for the step.
  static bool was_held(const StepReport& report) { return report.held(); }
  // Returns to the moment before the first step that was held. Running it again gives the same bits.
  void release(const StepReport& held);

  // Runs the next step's forward and backward without its update, and returns the mean loss. `other` may
  // replace the run's precision, and then comes with its own limit on the samples in a micro-batch.
  double dry_run(const Batch& batch, const LossFunction& loss, Monitor& monitor,
                 const Precision* other = nullptr, int64_t most_samples = 0);
  // The mean loss of each sample, without dropout.
  std::vector<float> losses_by_sample(const Batch& batch, const LossFunction& loss);
  Evaluation evaluate(const Batches& batches, const LossFunction& loss);
  // Runs a step's forward and backward passes under `observer`, without the update.
  void observe_passes(const Batch& batch, const LossFunction& loss, LinearObserver& observer);

  // Runs `body`, with a team of threads if the device is the CPU. GPU kernels need no host threads.
  static void run_on(Device device, FunctionRef<void()> body);

  // Allocates the gradients and moments on first use, so an engine that only evaluates never has them.
  Optimizer& optimizer();
  // What is kept beside a trained parameter's masters: its update rule's arrays, and then OsciReset's.
  std::vector<StateArray> state_of(const Parameter& parameter);
  // Their names, which ranks that do not hold the parameter know too.
  std::vector<std::string> state_names(const Parameter& parameter) const;
  const std::vector<Parameter*>& parameters() const { return parameters_; }
  // All of the model's trained parameters, wherever they are held.
  std::vector<const Parameter*> trained_parameters() const;
  ModelShards& shards();
  // Sets the counts of steps and samples on resuming. The optimiser's state must be restored first.
  void continue_from(int64_t step, int64_t sample);

  const EngineOptions options;
  const Device device;
  PrecisionPlan plan;
  StepControl control;
  int64_t steps = 0, samples = 0;
  std::optional<StepGraph> graph;

 private:
  void queue_step(const HeldBatch& batch, const LossFunction& loss, const GridSettling::Step& settling,
                  Monitor* monitor);
  double unscale_factor(const HeldBatch& batch, const Tensor& totals) const;
  void update(const kernels::StepEvidence& evidence, const HeldBatch& batch,
              const GridSettling::Step& settling);
  void begin_passes(PrecisionPlan& in_force);
  ForwardContext in_this_step(ForwardContext context) const;
  void forward_only(const Batch& batch, const LossFunction& loss, const ForwardContext& context,
                    int64_t most_samples, FunctionRef<void(const Loss&)> take);
  Tensor accumulate(const HeldBatch& batch, const LossFunction& loss, ForwardContext context,
                    int64_t most_samples = 0);
  void mask_gradients_of_zeros();
  [[noreturn]] void give_up(const StepReport& report, const HeldBatch& batch, const LossFunction& loss);

  std::optional<PrecisionPlan> export_plan_;  // for validation, in quantisation-aware training
  std::vector<Parameter*> parameters_;
  std::shared_ptr<ModelShards> shards_;
  const Mesh& mesh_;
  PassRunner passes_;
  ExpertLoads loads_;
  std::optional<Optimizer> optimizer_;
  std::optional<GridSettling> settling_;
  std::optional<StepReport> last_report_;
  int64_t released_step_ = 0;  // its delayed scales have been started already
};

}  // namespace mantissa
