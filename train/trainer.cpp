#include "train/trainer.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <utility>

#include "autograd/node.h"
#include "autograd/ops.h"
#include "core/check.h"
#include "core/device_runtime.h"
#include "kernels/cpu/team.h"
#include "kernels/elementwise.h"
#include "kernels/profile.h"
#include "train/first_non_finite.h"
#include "train/micro_batches.h"
#include "train/monitor.h"

namespace mantissa {
namespace {

constexpr LossScaleOptions kNoLossScale{.initial = 1, .min = 1, .max = 1};

float assumed_count(const HeldBatch& batch) { return static_cast<float>(batch.terms()); }

}  // namespace

Trainer::Trainer(const World& world, Module& model, const EngineOptions& options, Device device)
    : options(options),
      device(device),
      plan(options.precision, model.parameters(), device),
      control(device, options.optimizer.clip,
              options.precision.loss_scaling ? options.loss_scale : kNoLossScale),
      parameters_(model.parameters()),
      shards_(ModelShards::of(model, world, options.layout, options.precision.compute, options.seed, device,
                              options.optimizer.state)),
      mesh_(shards_->mesh),
      // Reusing the last pass's order of collectives keeps results bit-identical only if all passes use the
      // same layers, which `cuda_graph` promises.
      passes_(*shards_, options.cuda_graph && device != Device::cpu && !shards_->gradients.keeps_all() &&
                            !options.layout.runs_in_lockstep()),
      loads_(parameters_) {
  if (options.precision.is_qat())
    export_plan_.emplace(options.precision.at_end(), model.parameters(), device);
  // A CUDA graph needs a single rank, because several ranks' hosts communicate in the middle of a step. It
  // also rules out a user's quantiser, which may run on the host, and rounded attention, which makes its mask
  // there, and experts, whose tokens are counted there.
  if (options.cuda_graph && device != Device::cpu && world.size() == 1 && !loads_.has_experts() &&
      !options.precision.has_quantizer() && !options.precision.attention.rounds())
    graph.emplace(device);
}

void Trainer::run_on(Device device, FunctionRef<void()> body) {
  device == Device::cpu ? cpu::with_team(body) : body();
}

StepReport Trainer::step(const HeldBatch& batch, const LossFunction& loss, const StepWatch& watch) {
  const double lr = options.optimizer.lr(steps + 1);
  require(std::isfinite(lr) && lr >= 0, "the learning rate of step {} is {}", steps + 1, lr);
  ModelShards& own = shards();
  optimizer();
  ScaleTable& scales = plan.scales();
  plan.enter_step(steps + 1);
  if (plan.starts_delayed_scales() && released_step_ != steps + 1) {
    // Delayed scales have no history yet, and a scale of 1 would flush small gradients to zero. So run the
    // batch once with current scaling, only to record each amax.
    accumulate(batch, loss, {.precision = {.use_current_scales = true}});
    mesh_.world().all_reduce_max(scales.signals());
    scales.commit(control.loss_scales(), control.held());
  }
  const auto settling = GridSettling::Step::of(options.precision, options.optimizer.lr, steps + 1);
  control.begin_step({static_cast<uint64_t>(steps), lr, settling.pull_rate, watch.limits});
  const auto queue = [&](const HeldBatch& held) { queue_step(held, loss, settling, watch.monitor); };
  if (graph && watch.monitor == nullptr && !kernels::Profiling::is_on()) {
    plan.forget_weights();
    graph->run(batch.rows, GridSettling::Step::kKinds * plan.last_change() + settling.kind(), queue);
  } else {
    queue(batch);
  }
  scales.commit(control.loss_scales(), control.held());
  StepReport report(steps + 1, lr, control.state());
  if (loads_.has_experts()) report.expert_loads_ = loads_.over(mesh_.world());
  report.samples_before_ = samples;
  report.scale_commits_before_ = scales.commits() - 1;
  for (size_t unit = 0; unit < own.units.size(); ++unit) own.weights.refresh(unit);

  // Reading `skipped()` waits for the GPU to finish this step, so read it only when the previous step's
  // report shows that one more skip would reach the limit.
  const std::optional<StepReport> before = std::exchange(last_report_, report);
  const int64_t most_skips = (before ? before->skips_in_a_row() : 0) + 1;
  if (most_skips >= options.max_skips_in_a_row && report.skipped() && !report.held())
    give_up(report, batch, loss);
  ++steps;
  samples += batch.samples;
  return report;
}

// The part of a step that a CUDA graph can capture. A replay skips this code, so it must change no host state
// that a later step reads.
void Trainer::queue_step(const HeldBatch& batch, const LossFunction& loss, const GridSettling::Step& settling,
                         Monitor* monitor) {
  ScaleTable& scales = plan.scales();
  // Tensor-parallel ranks route the same tokens.
  const bool counts_loads = loads_.has_experts() && mesh_.group(MeshAxis::tensor).rank() == 0;
  if (counts_loads) loads_.clear();
  const Tensor totals =
      accumulate(batch, loss,
                 {.random = {.step_on_device = graph ? &control.inputs()->step : nullptr},
                  .hooks = {.observer = monitor, .routed = counts_loads ? &loads_.count : nullptr}});
  plan.forget_weights();
  if (options.keep_zeros) mask_gradients_of_zeros();
  shards_->add_gradient_squares(totals.slice(2, 1));
  // A graph implies a single rank, so skip the all-reduces. Under a launcher even a single rank uses NCCL,
  // whose stream a capture cannot join.
  if (!graph) {
    mesh_.world().all_reduce_sum(totals);
    mesh_.world().all_reduce_max(scales.signals());
  }
  shards_->weights.settle();
  const auto apply = [&] {
    update({totals.slice(0, 2), totals.slice(2, 1), scales.non_finite()}, batch, settling);
  };
  if (monitor == nullptr) return apply();
  monitor->measure_gradients_and_weights(unscale_factor(batch, totals));
  monitor->measure_update(apply);
}

// The factor that turns the summed gradients into means, given the whole batch's totals.
double Trainer::unscale_factor(const HeldBatch& batch, const Tensor& totals) const {
  const double count = totals.slice(1, 1).item();
  return assumed_count(batch) / (count > 0 ? count : 1) / control.read_state().loss_scale;
}

void Trainer::release(const StepReport& held) {
  kernels::StepState state = control.read_state();
  state.held = state.skipped = 0;
  control.set_state(state);
  plan.scales().set_commits(held.scale_commits_before_);
  continue_from(held.step() - 1, held.samples_before_);
  released_step_ = held.step();
}

double Trainer::dry_run(const Batch& batch, const LossFunction& loss, Monitor& monitor,
                        const Precision* other, int64_t most_samples) {
  optimizer();
  plan.enter_step(steps + 1);
  std::optional<PrecisionPlan> other_plan;
  if (other != nullptr) other_plan.emplace(*other, parameters_, device);
  const Tensor totals = accumulate(
      batch, loss, {.precision = {other_plan ? &*other_plan : &plan}, .hooks = {.observer = &monitor}},
      most_samples);
  mesh_.world().all_reduce_sum(totals);
  monitor.measure_gradients_and_weights(unscale_factor(batch, totals));
  return totals.slice(0, 1).item() / std::max(totals.slice(1, 1).item(), 1.0F);
}

std::vector<float> Trainer::losses_by_sample(const Batch& batch, const LossFunction& loss) {
  const NoTape not_training;
  begin_passes(plan);
  const Tensor sums = Tensor::zeros({2, batch.samples()}, DType::fp32, device);
  forward_only(batch, loss, {.precision = {&plan}}, 1, [&](const Loss& terms) {
    const int64_t sample = current_context().random.first_sample;
    sums.flat().slice(sample, 1).copy_from(terms.sum().value().flat());
    sums.flat().slice(batch.samples() + sample, 1).copy_from(terms.count().flat());
  });
  mesh_.world().all_reduce_sum(sums);
  std::vector<float> losses = sums.slice(0, 1).to_floats();
  std::ranges::transform(losses, sums.slice(1, 1).to_floats(), losses.begin(),
                         [](float sum, float count) { return sum / (count > 0 ? count : 1); });
  return losses;
}

void Trainer::update(const kernels::StepEvidence& evidence, const HeldBatch& batch,
                     const GridSettling::Step& settling) {
  control.decide(evidence, assumed_count(batch));
  settling_->apply(settling, control.state(), options.keep_zeros);
  optimizer_->update(control.state(), options.keep_zeros);
  if (options.precision.masters) return;
  for (const FlatUnit& unit : shards_->units) {
    unit.masters.change([&](const Tensor& masters) {
      kernels::convert(kernels::converted(unit.working(), options.precision.compute), masters);
    });
  }
}

void Trainer::observe_passes(const Batch& batch, const LossFunction& loss, LinearObserver& observer) {
  optimizer();
  accumulate(batch, loss, {.hooks = {.observer = &observer}});
}

Evaluation Trainer::evaluate(const Batches& batches, const LossFunction& loss) {
  const NoTape not_training;
  PrecisionPlan& in_force = export_plan_ ? *export_plan_ : plan;
  begin_passes(in_force);
  struct Totals {
    double sum, count;
    int64_t first_non_finite;  // the batch; the number of batches if there is none
  };
  Totals own{0, 0, batches.count}, all = own;
  for (int64_t index = 0; index < batches.count; ++index) {
    forward_only(batches.at(index), loss, {.precision = {&in_force}}, options.micro_batch,
                 [&](const Loss& terms) {
                   own.sum += terms.sum().value().item();
                   own.count += terms.count().item();
                 });
    if (!std::isfinite(own.sum) || in_force.scales().has_met_non_finite())
      own.first_non_finite = std::min(own.first_non_finite, index);
  }
  for (const std::string& bytes :
       mesh_.world().host_all_gather({reinterpret_cast<const char*>(&own), sizeof own})) {
    Totals other{};
    std::memcpy(&other, bytes.data(), sizeof other);
    all = {all.sum + other.sum, all.count + other.count,
           std::min(all.first_non_finite, other.first_non_finite)};
  }
  std::string non_finite;
  if (all.first_non_finite < batches.count) {
    // Run that batch again to find the first non-finite tensor.
    forward_only(batches.at(all.first_non_finite), loss,
                 {.precision = {&in_force}, .hooks = {.first_non_finite = &non_finite}}, options.micro_batch,
                 [](const Loss& /*terms*/) {});
    if (own.first_non_finite == all.first_non_finite && non_finite.empty()) non_finite = "the loss";
    all.sum = NAN;
  }
  if (export_plan_) export_plan_->forget_weights();
  Evaluation result{all.sum / (all.count > 0 ? all.count : 1), std::llround(all.count)};
  if (std::isfinite(result.loss)) return result;
  result.non_finite = non_finite_weight(*shards_);
  if (result.non_finite.empty()) result.non_finite = first_non_finite_among(mesh_.world(), non_finite);
  return result;
}

Optimizer& Trainer::optimizer() {
  if (optimizer_) return *optimizer_;
  require(!trained_parameters().empty(),
          "every parameter of the model is frozen, so there is nothing to train");
  double gradients = 0;
  for (const FlatUnit& unit : shards().units)
    gradients += static_cast<double>(
        (options.layout.shard < Shard::gradients ? unit.length : unit.masters.elements()) * sizeof(float));
  require_memory(device, gradients + Optimizer::state_bytes(shards_->units, options.optimizer),
                 mesh_.world().ranks_on_node(), "training, for the gradients and the optimiser's state,",
                 "shard the model over more ranks, or make it smaller");
  shards_->gradients.clear();
  settling_.emplace(shards_->units, plan);
  return optimizer_.emplace(shards_->units, options.optimizer, options.precision.compute);
}

std::vector<StateArray> Trainer::state_of(const Parameter& parameter) {
  std::vector<StateArray> arrays = optimizer().state_of(parameter);
  std::ranges::copy(settling_->state_of(parameter), std::back_inserter(arrays));
  return arrays;
}

std::vector<std::string> Trainer::state_names(const Parameter& parameter) const {
  std::vector<std::string> names = Optimizer::state_names(parameter, options.optimizer);
  if (GridSettling::has_state(parameter, options.precision))
    names.insert(names.end(), GridSettling::kStateNames.begin(), GridSettling::kStateNames.end());
  return names;
}

std::vector<const Parameter*> Trainer::trained_parameters() const {
  std::vector<const Parameter*> trained;
  std::ranges::remove_copy_if(parameters_, std::back_inserter(trained), &Parameter::is_frozen);
  return trained;
}

ModelShards& Trainer::shards() {
  require(shards_->holds_parameters(), "a newer Engine has taken over this one's model; use that one");
  return *shards_;
}

void Trainer::continue_from(int64_t step, int64_t sample) {
  steps = step;
  samples = sample;
  released_step_ = 0;
  plan.enter_step(std::max<int64_t>(step, 1));
  last_report_ = StepReport(step, 0, control.state());
}

// Resets the cached weights and the scale signals, so that an earlier exception or assignment to a parameter
// leaves nothing stale.
void Trainer::begin_passes(PrecisionPlan& in_force) {
  plan.forget_weights();
  in_force.forget_weights();
  in_force.scales().signals().zero();
  shards().weights.quantize_slices(in_force);
}

ForwardContext Trainer::in_this_step(ForwardContext context) const {
  context.random.seed = options.seed;
  context.random.step = steps;
  return context;
}

void Trainer::forward_only(const Batch& batch, const LossFunction& loss, const ForwardContext& context,
                           int64_t most_samples, FunctionRef<void(const Loss&)> take) {
  passes_.run({MicroBatches(batch, mesh_, most_samples, device), loss, in_this_step(context), {}, take});
  shards_->collectives.rest();
}

// Runs forward and backward, and leaves the batch's gradients in each unit's shard. Returns three numbers:
// this rank's share of the loss sum and of the count, and a zero to which the caller adds the squared
// gradient norm.
Tensor Trainer::accumulate(const HeldBatch& batch, const LossFunction& loss, ForwardContext context,
                           int64_t most_samples) {
  if (context.precision.plan == nullptr) context.precision.plan = &plan;
  begin_passes(*context.precision.plan);
  shards_->gradients.clear();
  Tensor totals = Tensor::zeros({3}, DType::fp32, device);
  const auto take = [&](const Loss& terms) {
    kernels::binary(kernels::Binary::add, totals.slice(0, 1), terms.sum().value(), totals.slice(0, 1));
    kernels::binary(kernels::Binary::add, totals.slice(1, 1), terms.count(), totals.slice(1, 1));
  };
  const Tensor seed = control.backward_seed(assumed_count(batch));
  if (loads_.has_experts() && options.balance_loss > 0)
    context.balance_seed = (Var(seed) * static_cast<float>(options.balance_loss)).value();
  context.precision.records_amax = true;
  context.z_loss = static_cast<float>(options.z_loss);
  context.recomputes = options.layout.recompute;
  const MicroBatches parts(batch, mesh_, most_samples > 0 ? most_samples : options.micro_batch, device);
  passes_.run({parts, loss, in_this_step(context), seed, take});
  shards_->gradients.finish();
  return totals;
}

void Trainer::mask_gradients_of_zeros() {
  for (const FlatUnit& unit : shards_->units) {
    for (const FlatUnit::Segment& segment : unit.segments) {
      const FlatUnit::Overlap own = unit.overlap(segment);
      if (own.count == 0 || layer_name(*segment.parameter).empty()) continue;
      const Tensor gradients = unit.gradients.slice(own.in_slice, own.count);
      gradients.copy_from(masked_like(unit.masters_of(segment).values(), gradients));
    }
  }
}

// Throws `Diverged`. Unless a weight is non-finite, it first repeats the step's passes and checks every
// tensor, to name the first non-finite one.
void Trainer::give_up(const StepReport& report, const HeldBatch& batch, const LossFunction& loss) {
  std::string non_finite = non_finite_weight(*shards_);
  if (non_finite.empty()) {
    accumulate(batch, loss, {.hooks = {.first_non_finite = &non_finite}});
    non_finite = first_non_finite_among(mesh_.world(), non_finite);
  }
  if (non_finite.empty()) non_finite = non_finite_gradient(*shards_);
  throw Diverged(message(
      "stopped at step {} after {} skipped steps in a row; the first non-finite tensor is {}. Try a lower "
      "`lr`, or a `precision` with more range",
      report.step(), report.skips_in_a_row(), non_finite.empty() ? "the gradient's norm" : non_finite));
}

}  // namespace mantissa
