#include "nn/pipelined.h"

#include <utility>

#include "autograd/forward_context.h"
#include "core/check.h"
#include "nn/stage_call.h"

namespace mantissa {
namespace {

// Any other model that the loss function runs, such as a teacher, runs whole.
StageCall* stage_of(const Pipelined* model) {
  StageCall* stage = current_context().stage;
  return stage != nullptr && stage->model == model ? stage : nullptr;
}

}  // namespace

std::vector<Var> Pipelined::through_layers(size_t count, std::vector<Var> values, const RunLayer& run) const {
  StageCall* stage = stage_of(this);
  if (stage != nullptr) {
    require(!std::exchange(stage->was_entered, true),
            "under `pipeline_parallel`, a loss function can call its model only once");
    require(count == stage->layers, "the model runs {} layers, but its pipeline_layers() lists {}", count,
            stage->layers);
    if (stage->first_layer > 0) {
      values = std::exchange(stage->values, {});
      current_context().random.noisy_ops = stage->noisy_ops;
    }
  }
  const size_t end = stage != nullptr ? stage->end_layer : count;
  for (size_t layer = stage != nullptr ? stage->first_layer : 0; layer < end; ++layer)
    values = run(layer, std::move(values));
  if (end == count) return values;
  require(values.size() <= kMostValues, "a stage can pass on {} values, not {}", kMostValues, values.size());
  stage->values = std::move(values);
  stage->noisy_ops = current_context().random.noisy_ops;
  throw StageCall::Ended();
}

bool Pipelined::ends_stage(size_t layer) const {
  const StageCall* stage = stage_of(this);
  return stage != nullptr && !stage->is_last() && layer + 1 == stage->end_layer;
}

}  // namespace mantissa
