#include "parallel/engine.h"

#include <cmath>
#include <cstring>
#include <optional>

#include <array>
#include "autograd/node.h"
#include "autograd/pass.h"
#include "autograd/precision_plan.h"
#include "core/check.h"
#include "core/host_limits.h"
#include "kernels/cpu/team.h"
#include "kernels/elementwise.h"
#include "optim/optimizer.h"

namespace mantissa {
namespace {

constexpr LossScaleOptions kNoLossScale{.initial = 1, .min = 1, .max = 1};

const EngineOptions& checked(const EngineOptions& options, const Module& model, const Communicator& ranks) {
  options.optimizer.validate();
  options.loss_scale.validate();
  require(options.micro_batch >= 0, "--micro-batch must be at least 1, not {}", options.micro_batch);
  require(options.max_skips_in_a_row >= 1, "--max-skips must be at least 1, not {}",
          options.max_skips_in_a_row);
  const double bytes_each = options.precision.compute == DType::fp32 ? 4 : 6;
  require_memory(bytes_each * static_cast<double>(model.parameter_count()), ranks.ranks_on_node(),
                 "the model", "make it smaller");
  return options;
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
  State(const World& world, Module& model, const EngineOptions& options)
      : ranks_(world.communicator()),
        options_(checked(options, model, ranks_)),
        plan_(options.precision, model.parameters(), Device::cpu),
        parameters_(model.parameters(), options.precision.compute, options.seed, Device::cpu) {}

  int64_t steps() const { return steps_; }
  const PrecisionPlan& plan() const { return plan_; }

  StepReport step(const Batch& batch, const LossFunction& loss) {
    if (!optimizer_) start_training();
    ScaleTable& scales = plan_.scales();
    if (scales.awaits_first_maxima()) {
      // A scale of 1 would flush small gradients, so a rehearsal of the first step finds its scales.
      accumulate(batch, loss);
      ranks_.maximum(scales.signals());
      scales.commit(optimizer_->loss_scales());
    }
    const Tensor loss_and_count = accumulate(batch, loss);
    ranks_.sum(parameters_.gradients());
    ranks_.sum(loss_and_count);
    ranks_.maximum(scales.signals());
    const double lr =
        optimizer_->update(steps_ + 1, loss_and_count, assumed_count(batch), scales.non_finite());
    scales.commit(optimizer_->loss_scales());
    StepReport report(steps_ + 1, lr, optimizer_->state());
    if (report.skips_in_a_row() >= options_.max_skips_in_a_row) give_up(report, batch, loss);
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
        if (!culprit.empty() || (std::isfinite(own[0]) && plan_.scales().non_finite().ints()[0] == 0)) return;
        own[0] = NAN;
        culprit = first_non_finite_weight();
        current_pass().first_non_finite = &culprit;
        loss(part).sum();
        if (culprit.empty()) culprit = "the loss";
      });
    }
    std::array<double, 2> all{};
    for (const std::string& bytes : ranks_.gather({reinterpret_cast<const char*>(own.data()), sizeof own})) {
      std::memcpy(own.data(), bytes.data(), sizeof own);
      all = {all[0] + own[0], all[1] + own[1]};
    }
    return {all[0] / std::max(all[1], 1.0), std::llround(all[1]), first_among_ranks(culprit)};
  }

 private:
  void start_training() {
    require_memory(3 * static_cast<double>(parameters_.masters().bytes()), ranks_.ranks_on_node(),
                   "training, for the gradients and AdamW's moments,", "make the model smaller");
    optimizer_.emplace(parameters_, options_.optimizer,
                       options_.precision.loss_scaling ? options_.loss_scale : kNoLossScale);
  }

  // Whatever came before, an exception or an assignment to a parameter included, leaves no trace.
  void begin_passes() {
    require(parameters_.holds_parameters(), "a newer Engine has taken over this one's model; use that one");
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
    for (int64_t index = 0; index < passes; ++index) {
      pass.first_sample = first + share * index / passes;
      pass.samples = first + share * (index + 1) / passes - pass.first_sample;
      const PassScope scope(pass);
      run(batch.slice(pass.first_sample, pass.samples));
    }
  }

  // Leaves this rank's gradients in the flat buffer, and returns its sum of losses and their count.
  Tensor accumulate(const Batch& batch, const LossFunction& loss, std::string* first_non_finite = nullptr) {
    begin_passes();
    kernels::fill(parameters_.gradients(), 0);
    Tensor totals = Tensor::zeros({2});
    const auto add_to = [](const Tensor& total, const Tensor& term) {
      kernels::binary(kernels::Binary::add, total, term, total);
    };
    for_each_pass(batch, {.keeps_maxima = true, .first_non_finite = first_non_finite},
                  [&](const Batch& part) {
                    Tape tape;
                    const Loss terms = loss(part);
                    terms.backward(tape, optimizer_->backward_seed(assumed_count(batch)));
                    add_to(totals.slice(0, 1), terms.sum().value());
                    add_to(totals.slice(1, 1), terms.count());
                  });
    return totals;
  }

  std::string first_non_finite_weight() const {
    for (const auto& [parameter, first] : parameters_.segments()) {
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
    if (culprit.empty()) accumulate(batch, loss, &culprit);
    for (const auto& [parameter, first] : parameters_.segments()) {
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

  const Communicator& ranks_;
  EngineOptions options_;
  PrecisionPlan plan_;
  FlatParameters parameters_;
  std::optional<Optimizer> optimizer_;
  int64_t steps_ = 0;
};

Engine::Engine(const World& world, Module& model, const EngineOptions& options) {
  cpu::with_team([&] { state_ = std::make_unique<State>(world, model, options); });
}

Engine::~Engine() = default;

StepReport Engine::step(const Batch& batch, const LossFunction& loss) {
  std::optional<StepReport> report;
  cpu::with_team([&] { report = state_->step(batch, loss); });
  return *report;
}

int64_t Engine::steps() const { return state_->steps(); }

Evaluation Engine::evaluate(const Batches& batches, const LossFunction& loss) {
  Evaluation result;
  cpu::with_team([&] { result = state_->evaluate(batches, loss); });
  return result;
}

Evaluation Engine::evaluate(const Batch& batch, const LossFunction& loss) {
  return evaluate(Batches{1, [&](int64_t /*index*/) { return batch; }}, loss);
}

std::vector<std::string> Engine::describe_gemms() const { return state_->plan().describe(); }

}  // namespace mantissa
