#include "parallel/engine.h"

#include <cmath>
#include <cstring>
#include <optional>

#include <array>
#include "autograd/node.h"
#include "autograd/pass.h"
#include "autograd/precision_plan.h"
#include "core/check.h"
#include "core/device_runtime.h"
#include "kernels/cpu/team.h"
#include "kernels/elementwise.h"
#include "optim/optimizer.h"
#include "parallel/gradient_buckets.h"
#include "parallel/mpi_communicator.h"
#include "parallel/nccl_communicator.h"

namespace mantissa {
namespace {

constexpr LossScaleOptions kNoLossScale{.initial = 1, .min = 1, .max = 1};

const EngineOptions& checked(const EngineOptions& options) {
  options.optimizer.validate();
  options.loss_scale.validate();
  require(options.micro_batch >= 0, "--micro-batch must be at least 1, not {}", options.micro_batch);
  require(options.max_skips_in_a_row >= 1, "--max-skips must be at least 1, not {}",
          options.max_skips_in_a_row);
  require(options.timeout_seconds > 0, "--timeout must be above 0, not {}", options.timeout_seconds);
  return options;
}

// A GPU's kernels need no threads of ours.
void run_on(Device device, FunctionRef<void()> body) {
  device == Device::cpu ? cpu::with_team(body) : body();
}

void check_batch(const Batch& batch) {
  require(batch.inputs.defined() && batch.inputs.shape().rank() >= 1 && batch.samples() >= 1,
          "a batch needs inputs, with at least one sample along their first axis");
  require(!batch.targets.defined() ||
              (batch.targets.shape().rank() >= 1 && batch.targets.shape()[0] == batch.samples()),
          "a batch's inputs of shape {} and targets of shape {} differ in their samples",
          batch.inputs.shape(), batch.targets.shape());
}

float assumed_count(const Batch& batch) {
  return static_cast<float>(
      std::max(batch.targets.defined() ? batch.targets.elements() : 0, batch.samples()));
}

}  // namespace

class Engine::State {
 public:
  State(const World& world, Module& model, const EngineOptions& options, Device device)
      : options_(options),
        device_(device),
        on_gpus_(device == Device::cuda && under_launcher()
                     ? nccl_world(world.communicator(), options.timeout_seconds)
                     : nullptr),
        ranks_(on_gpus_ ? *on_gpus_ : world.communicator()),
        plan_(options.precision, model.parameters(), device),
        parameters_(model.parameters(), options.precision.compute, options.seed, device) {}

  int64_t steps() const { return steps_; }
  Device device() const { return device_; }
  const PrecisionPlan& plan() const { return plan_; }

  StepReport step(const Batch& batch, const LossFunction& loss) {
    if (!training_) start_training();
    Optimizer& optimizer = training_->optimizer;
    ScaleTable& scales = plan_.scales();
    if (scales.awaits_first_maxima()) {
      // A scale of 1 would flush small gradients, so a rehearsal of the first step finds its scales.
      accumulate(batch, loss, {});
      ranks_.maximum(scales.signals());
      scales.commit(optimizer.loss_scales());
    }
    const Tensor loss_and_count =
        accumulate(batch, loss, {.gradient_is_complete = [this](const Parameter& parameter) {
                     training_->buckets.complete(parameter);
                   }});
    training_->buckets.finish();
    ranks_.sum(loss_and_count);
    ranks_.maximum(scales.signals());
    const double lr = optimizer.update(steps_ + 1, loss_and_count, assumed_count(batch), scales.non_finite());
    scales.commit(optimizer.loss_scales());

    StepReport report(steps_ + 1, lr, optimizer.state());
    // The step before says whether this one could be a skip too many. Only then need the host wait for this
    // one.
    const std::optional<StepReport> before = std::exchange(last_report_, report);
    const int64_t most_skips = (before ? before->skips_in_a_row() : 0) + 1;
    if (most_skips >= options_.max_skips_in_a_row && report.skipped()) give_up(report, batch, loss);
    ++steps_;
    return report;
  }

  Evaluation evaluate(const Batches& batches, const LossFunction& loss) {
    const NoTape not_training;
    begin_passes();
    std::array<double, 2> own{};
    std::string culprit;
    for (int64_t index = 0; index < batches.count && culprit.empty(); ++index) {
      for_each_pass(batches.at(index), {}, [&](const Batch& part) {
        const Loss terms = loss(part);
        own[0] += terms.sum().value().item();
        own[1] += terms.count().item();
        if (!culprit.empty() ||
            (std::isfinite(own[0]) && plan_.scales().non_finite().to(Device::cpu).ints()[0] == 0))
          return;
        own[0] = NAN;
        culprit = first_non_finite_weight();
        current_pass().first_non_finite = &culprit;
        loss(part).sum();
        if (culprit.empty()) culprit = "the loss";
      });
    }
    synchronize(device_);  // which has a deadline, as the gathering has not
    std::array<double, 2> all{};
    for (const std::string& bytes : ranks_.gather({reinterpret_cast<const char*>(own.data()), sizeof own})) {
      std::memcpy(own.data(), bytes.data(), sizeof own);
      all = {all[0] + own[0], all[1] + own[1]};
    }
    return {all[0] / std::max(all[1], 1.0), std::llround(all[1]), first_among_ranks(culprit)};
  }

 private:
  struct Training {
    Training(FlatParameters& parameters, const EngineOptions& options, const Communicator& ranks)
        : optimizer(parameters, options.optimizer,
                    options.precision.loss_scaling ? options.loss_scale : kNoLossScale),
          buckets(parameters, ranks) {}

    Optimizer optimizer;
    GradientBuckets buckets;
  };

  void start_training() {
    require_memory(device_, 3 * static_cast<double>(parameters_.masters().bytes()), ranks_.ranks_on_node(),
                   "training, for the gradients and AdamW's moments,", "make the model smaller");
    training_.emplace(parameters_, options_, ranks_);
  }

  // Whatever came before, an exception or an assignment to a parameter included, leaves no trace.
  void begin_passes() {
    require(parameters_.holds_parameters(), "a newer Engine has taken over this one's model; use that one");
    if (training_) training_->buckets.reset();
    plan_.forget_weights();
    plan_.scales().signals().zero();
  }

  // This rank's share of the batch, in passes of nearly equal size. A rank may have none.
  void for_each_pass(const Batch& batch, Pass pass, FunctionRef<void(const Batch&)> run) {
    check_batch(batch);
    const int64_t first = ceil_div(batch.samples() * ranks_.rank(), ranks_.size());
    const int64_t share = ceil_div(batch.samples() * (ranks_.rank() + 1), ranks_.size()) - first;
    const int64_t passes = ceil_div(
        share, options_.micro_batch > 0 ? std::min(options_.micro_batch, batch.samples()) : batch.samples());
    pass.seed = options_.seed;
    pass.step = steps_;
    pass.plan = &plan_;
    const Autocast autocast(options_.precision.compute);
    const Batch own = batch.slice(first, share).to(device_);
    const auto announce = std::exchange(pass.gradient_is_complete, nullptr);
    for (int64_t index = 0; index < passes; ++index) {
      pass.first_sample = first + share * index / passes;
      pass.samples = first + share * (index + 1) / passes - pass.first_sample;
      if (index + 1 == passes) pass.gradient_is_complete = announce;
      const PassScope scope(pass);
      run(own.slice(pass.first_sample - first, pass.samples));
    }
  }

  // Leaves this rank's gradients in the flat buffer, and returns its sum of losses and their count.
  Tensor accumulate(const Batch& batch, const LossFunction& loss, Pass pass) {
    begin_passes();
    kernels::fill(parameters_.gradients(), 0);
    Tensor totals = Tensor::zeros({2}, DType::fp32, device_);
    const auto add_to = [](const Tensor& total, const Tensor& term) {
      kernels::binary(kernels::Binary::add, total, term, total);
    };
    pass.keeps_maxima = true;
    for_each_pass(batch, pass, [&](const Batch& part) {
      Tape tape;
      // A loss function may run a backward of its own, which completes nothing.
      auto announce = std::exchange(current_pass().gradient_is_complete, nullptr);
      const Loss terms = loss(part);
      current_pass().gradient_is_complete = std::move(announce);
      terms.backward(tape, training_->optimizer.backward_seed(assumed_count(batch)));
      add_to(totals.slice(0, 1), terms.sum().value());
      add_to(totals.slice(1, 1), terms.count());
    });
    return totals;
  }

  std::string first_non_finite_weight() const {
    for (const auto& [parameter, first, length] : parameters_.segments()) {
      if (!all_finite(parameter->value())) return parameter->name();
      if (const DType dtype = options_.precision.compute; !all_finite(parameter->value_as(dtype))) {
        return fmt::format("{} in {}", parameter->name(), dtype);
      }
    }
    return {};
  }

  std::string first_among_ranks(const std::string& own) const {
    for (int rank = 0; const std::string& text : ranks_.gather(own)) {
      if (!text.empty()) return ranks_.size() == 1 ? text : fmt::format("{} on rank {}", text, rank);
      ++rank;
    }
    return {};
  }

  // Repeats the step's passes while looking at every tensor.
  [[noreturn]] void give_up(const StepReport& report, const Batch& batch, const LossFunction& loss) {
    std::string culprit = first_non_finite_weight();
    if (culprit.empty()) accumulate(batch, loss, {.first_non_finite = &culprit});
    for (const auto& [parameter, first, length] : parameters_.segments()) {
      if (culprit.empty() && !all_finite(parameter->gradient()))
        culprit = "the gradient of " + parameter->name();
    }
    culprit = first_among_ranks(culprit);
    fail(
        "stopped at step {} after {} skipped steps in a row; the first non-finite tensor is {}. Try a lower "
        "--lr, "
        "or a --precision with more range",
        report.step(), report.skips_in_a_row(), culprit.empty() ? "the gradient's norm" : culprit);
  }

  EngineOptions options_;
  Device device_;
  std::shared_ptr<const Communicator> on_gpus_;
  const Communicator& ranks_;
  PrecisionPlan plan_;
  FlatParameters parameters_;
  std::optional<Training> training_;
  std::optional<StepReport> last_report_;
  int64_t steps_ = 0;
};

Engine::Engine(const World& world, Module& model, const EngineOptions& options) {
  const Device device = world.choose_device(checked(options).device);
  const double bytes_each = options.precision.compute == DType::fp32 ? 4 : 6;
  require_memory(device, bytes_each * static_cast<double>(model.parameter_count()),
                 world.communicator().ranks_on_node(), "the model", "make it smaller");
  run_on(device, [&] { state_ = std::make_unique<State>(world, model, options, device); });
}

Engine::~Engine() = default;

StepReport Engine::step(const Batch& batch, const LossFunction& loss) {
  std::optional<StepReport> report;
  run_on(device(), [&] { report = state_->step(batch, loss); });
  return *report;
}

int64_t Engine::steps() const { return state_->steps(); }

Device Engine::device() const { return state_->device(); }

Evaluation Engine::evaluate(const Batches& batches, const LossFunction& loss) {
  Evaluation result;
  run_on(device(), [&] { result = state_->evaluate(batches, loss); });
  return result;
}

Evaluation Engine::evaluate(const Batch& batch, const LossFunction& loss) {
  return evaluate(Batches{1, [&](int64_t /*index*/) { return batch; }}, loss);
}

std::vector<std::string> Engine::describe_gemms() const { return state_->plan().describe(); }

}  // namespace mantissa
