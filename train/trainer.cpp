#include "train/trainer.h"

#include <array>
#include <cmath>
#include <cstring>
#include <map>
#include <utility>

#include "autograd/node.h"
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

float assumed_count(const Batch& batch) { return static_cast<float>(terms_in(batch)); }

}  // namespace

// Lets a micro-batch's ops gather sharded weights, from its forward until it is destroyed.
class Trainer::Pass : NonCopyable {
 public:
  Pass(Trainer& trainer, const MicroBatches& parts, int64_t index, const ForwardContext& shared)
      : context(parts.placed(shared, index)), weights_(trainer.shards_->weights) {
    context.random.seed = trainer.options.seed;
    context.random.step = trainer.steps;
    // Reusing the last pass's order of collectives keeps results bit-identical only if all passes use the
    // same layers, which `cuda_graph` promises.
    if (trainer.options.cuda_graph && trainer.device != Device::cpu &&
        !trainer.shards_->gradients.keeps_all())
      trainer.shards_->collectives.begin_pass(context.precision.records_amax);
    weights_.begin_pass(context.precision.records_amax);
  }
  ~Pass() { weights_.end_pass(); }

  // Runs ops in the micro-batch's context.
  void run(FunctionRef<void()> ops) const {
    const Autocast autocast(context.precision.plan->precision().compute);
    const ContextScope scope(context);
    ops();
  }

  ForwardContext context;
  // What waits for backward, in training.
  std::optional<Tape> tape;
  std::optional<Loss> terms;

 private:
  WeightGathers& weights_;
};

Trainer::Trainer(const World& world, Module& model, const EngineOptions& options, Device device)
    : options(options),
      device(device),
      plan(options.precision, model.parameters(), device),
      control(device, options.optimizer.clip,
              options.precision.loss_scaling ? options.loss_scale : kNoLossScale),
      parameters_(model.parameters()),
      shards_(ModelShards::of(model, world, options.layout, options.precision.compute, options.seed, device,
                              options.optimizer.state)),
      mesh_(shards_->mesh) {
  if (options.precision.is_qat())
    export_plan_.emplace(options.precision.at_end(), model.parameters(), device);
  // A CUDA graph needs a single rank, because several ranks' hosts communicate in the middle of a step. It
  // also rules out a user's quantiser, which may run on the host, and rounded attention, which makes its mask
  // there.
  if (options.cuda_graph && device != Device::cpu && world.size() == 1 &&
      !options.precision.has_quantizer() && !options.precision.attention.rounds())
    graph.emplace(device);
}

void Trainer::run_on(Device device, FunctionRef<void()> body) {
  device == Device::cpu ? cpu::with_team(body) : body();
}

StepReport Trainer::step(const Batch& batch, const LossFunction& loss, const StepWatch& watch) {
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
  const auto queue = [&](const Batch& whole) { queue_step(whole, loss, settling, watch.monitor); };
  if (graph && watch.monitor == nullptr && !kernels::Profiling::is_on()) {
    check_batch(batch);
    plan.forget_weights();
    graph->run(batch, GridSettling::Step::kKinds * plan.last_change() + settling.kind(), queue);
  } else {
    queue(batch);
  }
  scales.commit(control.loss_scales(), control.held());
  StepReport report(steps + 1, lr, control.state());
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
  samples += batch.samples();
  return report;
}

// The part of a step that a CUDA graph can capture. A replay skips this code, so it must change no host state
// that a later step reads.
void Trainer::queue_step(const Batch& batch, const LossFunction& loss, const GridSettling::Step& settling,
                         Monitor* monitor) {
  ScaleTable& scales = plan.scales();
  const Tensor totals = accumulate(batch, loss,
                                   {.random = {.step_on_device = graph ? &control.inputs()->step : nullptr},
                                    .hooks = {.observer = monitor}});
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
double Trainer::unscale_factor(const Batch& batch, const Tensor& totals) const {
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
  const Tensor losses = Tensor::zeros({batch.samples()}, DType::fp32, device);
  for_each_forward(batch, 1, plan, [&](const Batch& sample) {
    const Tensor mean = loss(sample).mean().value().flat();
    if (mesh_.counts(kBatchPlacement)) losses.slice(current_context().random.first_sample, 1).copy_from(mean);
  });
  shards_->collectives.rest();
  mesh_.world().all_reduce_sum(losses);
  return losses.to_floats();
}

void Trainer::update(const kernels::StepEvidence& evidence, const Batch& batch,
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
  std::array<double, 2> own{};
  std::string non_finite;
  for (int64_t index = 0; index < batches.count && non_finite.empty(); ++index) {
    for_each_forward(batches.at(index), options.micro_batch, in_force, [&](const Batch& part) {
      const Loss terms = loss(part);
      own[0] += terms.sum().value().item();
      own[1] += terms.count().item();
      // Run the micro-batch again to find the first non-finite tensor. Tensor-parallel ranks share its
      // samples, so they must decide on that together.
      if (!non_finite.empty() ||
          mesh_.group(MeshAxis::tensor)
                  .host_max(!std::isfinite(own[0]) || in_force.scales().has_met_non_finite() ? 1 : 0) == 0)
        return;
      current_context().hooks.first_non_finite = &non_finite;
      loss(part).sum();
      if (non_finite.empty()) non_finite = "the loss";
    });
  }
  shards_->collectives.rest();
  if (export_plan_) export_plan_->forget_weights();
  if (!mesh_.counts(kBatchPlacement)) own = {};
  if (in_force.scales().has_met_non_finite() || !non_finite.empty()) own[0] = NAN;
  std::array<double, 2> all{};
  for (const std::string& bytes :
       mesh_.world().host_all_gather({reinterpret_cast<const char*>(own.data()), sizeof own})) {
    std::memcpy(own.data(), bytes.data(), sizeof own);
    all = {all[0] + own[0], all[1] + own[1]};
  }
  Evaluation result{all[0] / (all[1] > 0 ? all[1] : 1), std::llround(all[1])};
  if (std::isfinite(result.loss)) return result;
  result.non_finite = non_finite_weight(*shards_);
  if (result.non_finite.empty()) result.non_finite = first_non_finite_among(mesh_.world(), non_finite);
  return result;
}

Optimizer& Trainer::optimizer() {
  if (optimizer_) return *optimizer_;
  require(!shards().units.empty(), "every parameter of the model is frozen, so there is nothing to train");
  double slices = 0;
  for (const FlatUnit& unit : shards().units)
    slices += static_cast<double>(unit.masters.elements() * sizeof(float));
  const double gradients = options.layout.shard < Shard::gradients ? mesh_.group(MeshAxis::shard).size() : 1;
  require_memory(device, gradients * slices + Optimizer::state_bytes(shards_->units, options.optimizer),
                 mesh_.world().ranks_on_node(), "training, for the gradients and the optimiser's state,",
                 "shard the model over more ranks, or make it smaller");
  shards_->gradients.clear();
  settling_.emplace(shards_->units, plan, mesh_.group(MeshAxis::shard));
  return optimizer_.emplace(shards_->units, options.optimizer,
                            Optimizer::Ranks{mesh_.world(), mesh_.group(MeshAxis::shard)},
                            options.precision.compute);
}

std::vector<StateArray> Trainer::state_of(const Parameter& parameter) {
  std::vector<StateArray> arrays = optimizer().state_of(parameter);
  std::ranges::copy(settling_->state_of(parameter), std::back_inserter(arrays));
  return arrays;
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

// Runs this rank's share of the batch forward only, and calls `run` in each micro-batch's context.
void Trainer::for_each_forward(const Batch& batch, int64_t most_samples, PrecisionPlan& in_force,
                               FunctionRef<void(const Batch&)> run) {
  const MicroBatches parts(batch, mesh_, most_samples, device);
  for (int64_t index = 0; index < parts.count(); ++index)
    Pass(*this, parts, index, {.precision = {&in_force}}).run([&] { run(parts.at(index)); });
}

// Runs forward and backward, and leaves the batch's gradients in each unit's shard. Returns three numbers:
// this rank's share of the loss sum and of the count, and a zero to which the caller adds the squared
// gradient norm.
Tensor Trainer::accumulate(const Batch& batch, const LossFunction& loss, ForwardContext context,
                           int64_t most_samples) {
  if (context.precision.plan == nullptr) context.precision.plan = &plan;
  begin_passes(*context.precision.plan);
  shards_->gradients.clear();
  Tensor totals = Tensor::zeros({3}, DType::fp32, device);
  const auto add_to = [&](int64_t total, const Tensor& term) {
    if (mesh_.counts(kBatchPlacement))
      kernels::binary(kernels::Binary::add, totals.slice(total, 1), term, totals.slice(total, 1));
  };
  context.precision.records_amax = true;
  context.z_loss = static_cast<float>(options.z_loss);
  context.recomputes = options.layout.recompute;
  const MicroBatches parts(batch, mesh_, most_samples > 0 ? most_samples : options.micro_batch, device);
  std::map<int64_t, Pass> open;
  for (const auto [kind, index] : one_at_a_time(parts.count())) {
    if (kind == PassAction::Kind::forward) {
      forward(open.try_emplace(index, *this, parts, index, context).first->second, parts.at(index), loss,
              index + 1 == parts.count());
      continue;
    }
    Pass& pass = open.at(index);
    pass.run([&] {
      pass.terms->backward(*pass.tape, control.backward_seed(assumed_count(batch)));
      shards_->gradients.end_pass();
      add_to(0, pass.terms->sum().value());
      add_to(1, pass.terms->count());
    });
    open.erase(index);
  }
  shards_->gradients.finish();
  return totals;
}

void Trainer::forward(Pass& pass, const Batch& part, const LossFunction& loss, bool is_last) {
  pass.run([&] {
    pass.tape.emplace();
    pass.terms = loss(part);
    require(!options.layout.recompute || current_context().recomputable_stretches > 0,
            "there is nothing to recompute; wrap the model's blocks in recomputable()");
    open_recording()->gradient_is_complete = [this, is_last](const Parameter& parameter) {
      shards_->gradient_is_complete(parameter, is_last);
    };
    pass.tape->close();
  });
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
void Trainer::give_up(const StepReport& report, const Batch& batch, const LossFunction& loss) {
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
