#include "train/engine.h"

#include <algorithm>
#include <cstring>
#include <map>

#include "core/check.h"
#include "core/device_runtime.h"
#include "core/text.h"
#include "kernels/rounding_error.h"
#include "train/trainer.h"

namespace mantissa {
namespace {

class RoundingObserver final : public LinearObserver {
 public:
  void rounded(const Parameter& weight, int operand, const Tensor& source, const QuantizedTensor& matrix,
               bool transposed) override {
    const std::string name = layer_name(weight);
    if (name.empty()) return;
    const auto layer = std::ranges::find(layers, name, &LayerRounding::layer);
    (layer != layers.end() ? *layer : layers.emplace_back(LayerRounding{name})).operands[operand] +=
        kernels::sample_rounding(source, matrix, transposed);
  }

  std::vector<LayerRounding> layers;
};

void validate(const EngineOptions& options) {
  options.optimizer.validate();
  options.loss_scale.validate();
  require(options.z_loss >= 0 && options.z_loss <= 1, "`z_loss` must be from 0 to 1, not {}", options.z_loss);
  require(options.balance_loss >= 0 && options.balance_loss <= 10,
          "`balance_loss` must be from 0 to 10, not {}", options.balance_loss);
  require(options.micro_batch >= 0, "`micro_batch` must be at least 1, not {}", options.micro_batch);
  require(options.max_skips_in_a_row >= 1, "`max_skips_in_a_row` must be at least 1, not {}",
          options.max_skips_in_a_row);
}

double bytes_of_weights(const Module& model, const EngineOptions& options, int ranks) {
  const Layout& layout = options.layout;
  const auto slices = static_cast<double>(layout.slices(ranks));
  const DType compute = options.precision.compute;
  const double each = static_cast<double>(size_of(compute)) / (layout.shard == Shard::full ? slices : 1) +
                      (compute == DType::fp32 ? 0 : 4 / slices);
  double bytes = 0;
  for (const Parameter* parameter : model.parameters()) {
    const double frozen = (parameter->is_packed() ? 0.5 : static_cast<double>(size_of(compute))) /
                          (layout.shard == Shard::full ? slices : 1);
    const auto parts =
        static_cast<int>(is_split(*parameter, layout.splits_stream()) ? layout.tensor_parallel : 1);
    // An expert's slices are fewer by as much as its holders are, unless it is not sharded.
    const int64_t holders =
        parameter->is_in_expert() && layout.shard == Shard::none ? layout.expert_parallel : 1;
    bytes += (parameter->is_frozen() ? frozen : each) *
             static_cast<double>(local_shape(*parameter, 0, parts).elements()) / static_cast<double>(holders);
  }
  return bytes / static_cast<double>(layout.pipeline_parallel);
}

// Adds the layers that the other ranks of `ranks` have measured, and puts all in the model's order.
std::vector<LayerRounding> with_those_of(const Communicator& ranks, const std::vector<LayerRounding>& own,
                                         const std::vector<Parameter*>& weights) {
  std::string text;
  for (const auto& [layer, operands] : own)
    text.append(layer).append(1, '\0').append(reinterpret_cast<const char*>(&operands), sizeof operands);
  std::map<std::string, LayerRounding> found;
  for (const std::string& other : ranks.host_all_gather(text)) {
    for (size_t at = 0; at < other.size();) {
      LayerRounding layer{other.c_str() + at};
      std::memcpy(&layer.operands, other.data() + (at += layer.layer.size() + 1), sizeof layer.operands);
      at += sizeof layer.operands;
      found.try_emplace(layer.layer, layer);
    }
  }
  std::vector<LayerRounding> all;
  for (const Parameter* weight : weights) {
    if (const auto layer = found.extract(layer_name(*weight))) all.push_back(layer.mapped());
  }
  return all;
}

}  // namespace

Engine::Engine(const World& world, Module& model, const EngineOptions& options) {
  validate(options);
  require_groups_fit(options.optimizer, model.parameters());
  require_layout_fits(options.layout, world.size(), model);
  const Device device = world.choose_device(options.device);
  require_memory(device, bytes_of_weights(model, options, world.size()), world.communicator().ranks_on_node(),
                 "the model", "shard it over more ranks, or make it smaller");
  Trainer::run_on(device, [&] { trainer_ = std::make_unique<Trainer>(world, model, options, device); });
}

Engine::~Engine() = default;

Trainer& Trainer::of(Engine& engine) { return *engine.trainer_; }

StepReport Engine::step(const Batch& batch, const LossFunction& loss) {
  std::optional<StepReport> report;
  Trainer::run_on(device(), [&] { report = trainer_->step(batch, loss); });
  return *report;
}

int64_t Engine::steps() const { return trainer_->steps; }
int64_t Engine::samples() const { return trainer_->samples; }
Device Engine::device() const { return trainer_->device; }

Evaluation Engine::evaluate(const Batches& batches, const LossFunction& loss) {
  Evaluation result;
  Trainer::run_on(device(), [&] { result = trainer_->evaluate(batches, loss); });
  return result;
}

Evaluation Engine::evaluate(const Batch& batch, const LossFunction& loss) {
  return evaluate(Batches{1, [&](int64_t /*index*/) { return batch; }}, loss);
}

std::vector<LayerRounding> Engine::measure_rounding(const Batch& batch, const LossFunction& loss) {
  RoundingObserver observer;
  Trainer::run_on(device(), [&] { trainer_->observe_passes(batch, loss, observer); });
  // Other stages, and other ranks' experts, have layers that this rank lacks.
  for (const MeshAxis axis : {MeshAxis::expert, MeshAxis::pipeline}) {
    if (const Communicator* ranks = trainer_->shards().mesh.others_along(axis))
      observer.layers = with_those_of(*ranks, observer.layers, trainer_->parameters());
  }
  return observer.layers;
}

std::vector<std::string> Engine::describe_gemms() const { return trainer_->plan.describe(); }

std::string Engine::describe_cuda_graph() const {
  const std::optional<StepGraph>& graph = trainer_->graph;
  if (!graph) return "";
  const std::string count = counted(graph->replayed_steps(), "step") + " replayed as a CUDA graph";
  if (!graph->problem().empty()) return count + "; recording failed: " + graph->problem();
  return graph->replayed_steps() > 0
             ? count
             : count + "; no two steps in a row started with the same GPU allocations";
}

}  // namespace mantissa
