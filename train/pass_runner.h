#pragma once

#include <map>

#include "parallel/model_shards.h"
#include "train/engine_options.h"
#include "train/micro_batches.h"
#include "train/schedule.h"

namespace mantissa {

// Runs a rank's micro-batches through its stages, in the schedule's order.
class PassRunner {
 public:
  struct Job {
    const MicroBatches& parts;
    const LossFunction& loss;
    ForwardContext context;
    // The gradient of the loss's sum, from which backward starts. If it is undefined, only forward runs.
    Tensor seed;
    // Receives the loss of each micro-batch that this rank counts, in its context and after any backward.
    FunctionRef<void(const Loss&)> take;
  };

  // `follows_scripts` is as in `CollectiveOrder::begin_pass`.
  PassRunner(ModelShards& shards, bool follows_scripts)
      : shards_(shards), follows_scripts_(follows_scripts) {}

  void run(const Job& job);

 private:
  ModelShards& shards_;
  bool follows_scripts_;
  std::map<PipelineShape, std::vector<Tick>> schedules_;
};

}  // namespace mantissa
