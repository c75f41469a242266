#include "workflows/run.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <numeric>
#include <utility>

#include "analysis/diagnosis.h"
#include "analysis/recipe_words.h"
#include "core/check.h"
#include "core/device_runtime.h"
#include "core/gpu.h"
#include "core/text.h"
#include "kernels/threads.h"
#include "parallel/together.h"
#include "train/checkpoint/progress.h"
#include "train/micro_batches.h"
#include "workflows/report.h"

namespace mantissa {
namespace {

// For a report, rounding errors are sampled at this many evenly spaced steps.
constexpr int64_t kRoundingSamples = 4;
// The monitor measures rounding on this many elements of each operand.
constexpr int64_t kMonitoredElements = 2048;
// A rollback also leaves out this many batches after the spike's, and twice as many each further time, in
// case the bad data goes on.
constexpr int64_t kRollbackMargin = 8;

bool is_multiple(int64_t step, int64_t every) { return every > 0 && step % every == 0; }

RunSettings joined(RunSettings first, const RunSettings& second) {
  first.insert(first.end(), second.begin(), second.end());
  return first;
}

// Checks all that can be checked before the engine is built, and returns the settings that a resume must
// keep.
RunSettings checked_settings(const World& world, TrainingTask& task, const RunOptions& options) {
  options.validate();
  for (const auto& [name, metric] : task.metrics())
    require(name != "loss" && name != "tokens",
            "a metric cannot be called '{}', since val_{} is logged already", name, name);
  RunSettings settings = guarded_settings(task, options);
  // Ranks that differed in any of these would wait for each other in different collectives.
  const RunSettings in_step{{"--resume", fmt::to_string(options.resume)},
                            {"--from-step", fmt::to_string(options.from_step.value_or(-1))},
                            {"--eval-every", fmt::to_string(options.eval_every)},
                            {"--save-every", fmt::to_string(options.checkpoints.every)},
                            {"--blocking-saves", fmt::to_string(options.blocking_saves)},
                            {"--monitor", fmt::to_string(options.monitor)},
                            {"--on-spike", options.on_spike == OnSpike::warn ? "warn" : "rollback"},
                            {"--max-rollbacks", fmt::to_string(options.max_rollbacks)},
                            {"--report", fmt::to_string(options.report)},
                            {"the number of validation batches", fmt::to_string(task.validation().count)}};
  require_same_on_all_ranks(world, joined(joined(settings, free_settings(options)), in_step));
  on_first_rank(world, [&] { RunFolder::require_usable(options.out, options.resume); });
  runtime_of(world.choose_device(options.engine.device)).allocator().forget_peak();
  return settings;
}

// Reading only this rank's share keeps a step's work from growing with the whole batch, and so with the
// ranks.
HeldBatch batch_to_hold(TrainingTask& task, int64_t sample, const Mesh& mesh) {
  const int64_t samples = task.batch_size();
  if (samples == 0) return task.batch_from(sample);
  const auto [first, count] = HeldBatch::needed_of(samples, mesh);
  return {task.samples_from(sample + first, count), first, samples};
}

double median(std::vector<double> values) {
  if (values.empty()) return NAN;
  std::ranges::sort(values);
  return (values[values.size() / 2] + values[(values.size() - 1) / 2]) / 2;
}

}  // namespace

RunSettings guarded_settings(TrainingTask& task, const RunOptions& options) {
  return with_engine_settings(joined(task.settings(), options.checkpoints.settings), options.engine);
}

RunSettings free_settings(const RunOptions& options) {
  const EngineOptions& engine = options.engine;
  return {{"--steps", fmt::to_string(options.steps)},
          {"--loss-scale", fmt::to_string(double{engine.loss_scale.initial})},
          {"--max-skips", fmt::to_string(engine.max_skips_in_a_row)},
          {"--gradient-wire", std::string(name_of(engine.layout.gradient_wire))},
          {"--micro-batch", fmt::to_string(engine.micro_batch)},
          {"--shard", std::string(name_of(engine.layout.shard))},
          {"--shard-group", fmt::to_string(engine.layout.shard_group)},
          {"--tensor-parallel", fmt::to_string(engine.layout.tensor_parallel)},
          {"--sequence-parallel", fmt::to_string(engine.layout.sequence_parallel)},
          {"--pipeline-parallel", fmt::to_string(engine.layout.pipeline_parallel)},
          {"--virtual-stages", fmt::to_string(engine.layout.virtual_stages)},
          {"--context-parallel", fmt::to_string(engine.layout.context_parallel)},
          {"--expert-parallel", fmt::to_string(engine.layout.expert_parallel)},
          {"--recompute", fmt::to_string(engine.layout.recompute)}};
}

std::string describe_hardware(const World& world, Device device) {
  const std::string ranks = counted(world.size(), "rank");
  if (device == Device::cuda)
    return fmt::format("cuda, {} on {} (sm_{})", ranks, cuda::gpu().name, cuda::gpu().capability);
  return fmt::format("cpu, {} with {}{}", ranks, counted(thread_count(), "thread"),
                     world.size() > 1 ? " each" : "");
}

std::pair<std::string, std::string> describe_machine(const World& world, Device device) {
  return {"Machine", describe_hardware(world, device) + ", Mantissa " MANTISSA_VERSION};
}

Run::Run(const World& world, TrainingTask& task, const RunOptions& options, RunObserver& observer,
         const RunRole& role)
    : world_(world),
      task_(task),
      options_(options),
      observer_(observer),
      role_(role),
      settings_(checked_settings(world, task, options)),
      engine_(world, task.model(), options.engine) {}

RunSummary Run::run() {
  observer_.on_start(engine_);
  // Wait for every rank to get this far, so that a failure on one of them leaves no output folder behind.
  world_.communicator().barrier();
  open_folder();
  try {
    if (!train()) return {.folder = folder_, .stopped = true, .steps = engine_.steps()};
    RunSummary summary = finish();
    write_reports();
    return summary;
  } catch (const Diverged& divergence) {
    checkpoints_->wait();
    if (out_) out_->record_divergence(divergence.what());
    write_reports();
    // Wait for rank 0, because another rank's exit could cut those writes short.
    world_.communicator().barrier();
    throw;
  }
}

void Run::open_folder() {
  folder_ = RunFolder::chosen(world_, options_.out);
  CheckpointOptions saving = options_.checkpoints;
  saving.settings = joined(task_.settings(), saving.settings);
  saving.in_background = !options_.blocking_saves;
  saving.on_note = [this](const std::string& note) { observer_.on_note(note); };
  // The newest checkpoint may already hold the update that causes a spike.
  if (options_.on_spike == OnSpike::rollback) saving.keep = std::max<int64_t>(saving.keep, 2);
  checkpoints_.emplace(trainer_, folder_, saving);
  checkpoints_->config = task_.config();
  checkpoints_->before_commit = [this] { out_->log->sync(); };
  on_first_rank(world_, [&] {
    RunFolder::require_usable(folder_, options_.resume);  // again, now that the folder is locked
    out_.emplace(folder_);
  });

  RunFolder::Beginning beginning{.skipped_samples = role_.skip_samples};
  if (const std::optional<int64_t> step = options_.from_step) {
    std::vector<int64_t> stored = checkpoints_->stored_steps();
    std::ranges::reverse(stored);
    require(std::ranges::count(stored, *step) > 0,
            "`from_step` {}: {} has no checkpoint of that step; it has {}", *step, folder_,
            stored.empty() ? "none" : fmt::format("those of the steps {}", fmt::join(stored, ", ")));
    checkpoints_->go_to(*step, saving.allow_changes);
    // A job that is killed and started again with the same flags needs this checkpoint again.
    checkpoints_->protect(*step, "the run went back to it");
    for (const analysis::Phase& phase : out_ ? out_->history.phases : std::vector<analysis::Phase>()) {
      if (phase.after_step >= *step && phase.skipped_samples > 0)
        observer_.on_note(fmt::format("going back undoes the skip of {} after step {}",
                                      counted(phase.skipped_samples, "sample"), phase.after_step));
    }
    beginning = {.goes_back = true,
                 .skipped_samples = options_.skip_batches * task_.batch_from(engine_.samples()).samples()};
  } else if (options_.resume) {
    checkpoints_->resume_or_start();
  }
  require(engine_.steps() <= options_.steps, "the run in {} has made {} steps, which is more than `steps` {}",
          folder_, engine_.steps(), options_.steps);
  on_first_rank(world_, [&] {
    if (engine_.steps() > 0 || beginning.goes_back) return;
    const std::string obstacle = out_->obstacle_to_restart(settings_, task_.config(), options_.steps);
    require(obstacle.empty() || saving.allow_changes,
            "{} holds a finished run with {}, and no checkpoint; choose another `out`, or replace it with "
            "`allow_changes`",
            folder_, obstacle);
    beginning.goes_back = !obstacle.empty() || out_->has_other_settings(settings_);
  });
  begin_phase(beginning);
}

void Run::begin_phase(RunFolder::Beginning beginning) {
  past_ = RunFolder::Past::from_text(from_first_rank(world_, [&] {
    analysis::RunHistory& history = out_->history;
    history.precision = options_.engine.precision.name;
    history.steps = options_.steps;
    history.setup = joined(task_.describe(), {describe_machine(world_, engine_.device())});
    history.recipe = analysis::in_words(options_.engine.precision);
    beginning.step = engine_.steps();
    beginning.settings = joined(joined(settings_, free_settings(options_)),
                                {{"the hardware", describe_hardware(world_, engine_.device())}});
    beginning.checkpoint_settings = checkpoints_->loaded_settings();
    beginning.config = task_.config();
    return out_->begin(beginning).to_text();
  }));
  // A rollback needs a checkpoint to return to, even if the spike comes early.
  if (options_.on_spike == OnSpike::rollback && engine_.steps() == 0) checkpoints_->save();
  trainer_.samples += past_.skipped_samples;
  detector_ = {};
  for (const SpikeDetector::Reading& reading : past_.readings) {
    if (reading.step == past_.latest_spike) detector_.begin_spike(reading.step);
    detector_.add(reading);
  }
  healthy_sample_.reset();
  lap_ = Clock::now();
}

bool Run::train() {
  while (engine_.steps() < options_.steps) {
    try {
      if (!advance()) return false;
    } catch (const Diverged&) {
      const int64_t step = engine_.steps() + 1, rollbacks = past_.rollbacks;
      examine({.step = step, .diverged = true}, step + 1 - trainer_.control.read_state().skips_in_a_row);
      if (past_.rollbacks == rollbacks) throw;
    }
  }
  return true;
}

// On a GPU, a step's results are read only after the next step is queued, so that the GPU never runs out of
// work.
bool Run::advance() {
  std::optional<Queued> next;
  try {
    next = queue_step();
  } catch (const Error&) {
    settle();
    throw;
  }
  if (!settle()) return true;
  queued_ = std::move(next);

  const int64_t step = engine_.steps();
  const bool is_last = step == options_.steps, validates = is_multiple(step, options_.eval_every) && !is_last;
  const bool samples_rounding =
      options_.report && (is_last || is_multiple(step, ceil_div(options_.steps, kRoundingSamples)));
  const bool saves = checkpoints_->is_due(observer_.should_stop());
  const bool ends_here = step == role_.stop_after;
  if ((engine_.device() == Device::cpu || is_last || validates || samples_rounding || saves || ends_here) &&
      !settle())
    return true;
  if (validates) observer_.on_validation(step, validate());
  if (samples_rounding) {
    aside([&] {
      const auto layers = engine_.measure_rounding(task_.batch_from(engine_.samples()), loss_);
      if (out_) out_->log->add_rounding(step, layers);
    });
  }
  if (saves && out_) out_->log->require_in_place();
  if (ends_here) checkpoints_->save();
  if ((saves && checkpoints_->save_due()) || ends_here) return false;
  if (validates || saves) lap_ = Clock::now();
  return true;
}

Run::Queued Run::queue_step() {
  const int64_t step = engine_.steps() + 1, first_sample = engine_.samples();
  std::optional<Queued> queued;
  const auto run = [&] {
    const HeldBatch batch = batch_to_hold(task_, first_sample, trainer_.shards().mesh);
    Trainer::run_on(engine_.device(), [&] {
      std::optional<Monitor> monitor;
      if (is_multiple(step, options_.monitor))
        monitor.emplace(task_.model(), trainer_.shards(), kMonitoredElements);
      const StepReport report =
          trainer_.step(batch, loss_, {detector_.limits_at(step), monitor ? &*monitor : nullptr});
      queued = {report, first_sample, batch.terms(),
                monitor ? monitor->finish(engine_.device()) : std::vector<LayerStats>()};
    });
  };
  // Discard the first step's profile, because that step also allocates memory and loads libraries.
  if (steps_queued_++ == 1) profile_ = {};
  options_.profile ? profile_.add(run) : run();
  return *queued;
}

bool Run::settle() {
  const std::optional<Queued> queued = std::exchange(queued_, std::nullopt);
  if (!queued) return true;
  const StepReport& report = queued->report;
  if (Trainer::was_held(report)) {
    trainer_.release(report);
    examine({.step = report.step(), .loss = report.loss(), .grad_norm = report.grad_norm()}, report.step());
    return false;
  }
  // A step's time includes logging the previous step.
  const auto previous = std::exchange(lap_, Clock::now());
  const double seconds = std::chrono::duration<double>(lap_ - previous).count();
  terms_per_step_ = queued->terms;
  if (out_) out_->log->add_step(report, seconds * 1000, static_cast<double>(terms_per_step_) / seconds);
  if (out_ && !queued->layers.empty()) out_->log->add_layers(report.step(), queued->layers);
  if (!report.skipped()) {
    if (detector_.limits_at(report.step()).loss < INFINITY || !healthy_sample_)
      healthy_sample_ = queued->first_sample;
    detector_.add({report.step(), report.loss(), report.grad_norm()});
  }
  if (report.skips_in_a_row() == 2) checkpoints_->protect_before(report.step() - 1, kRowOfSkips);
  observer_.on_step(report);
  return true;
}

// The trainer stands just before the spike's step, and stays there unless the spike is rolled back.
void Run::examine(Spike spike, int64_t first_bad_step) {
  const SpikeDetector::Normal normal = detector_.normal_at(spike.step);
  spike.usual_loss = normal.loss;
  spike.usual_grad_norm = normal.grad_norm;
  observer_.on_spike(spike);
  checkpoints_->protect_before(first_bad_step, spike.diverged ? kRowOfSkips : "a spike");
  aside([&] {
    const int64_t first = engine_.samples();
    std::map<std::string, Tensor> operands;
    // Without a healthy step to go by, the run's first batch is the best guess, or else the next one.
    const Batch batch = task_.batch_from(first);
    const analysis::Suspects suspects{
        task_.model(),
        loss_,
        batch,
        task_.batch_from(healthy_sample_.value_or(first > 0 ? 0 : batch.samples())),
        [&](int64_t index) { return task_.locate(first + index); },
        options_.save_operands && out_ ? &operands : nullptr,
        options_.on_spike == OnSpike::rollback && past_.rollbacks < options_.max_rollbacks};
    std::vector<LayerStats> layers;
    Trainer::run_on(engine_.device(),
                    [&] { layers = analysis::diagnose(trainer_, detector_, suspects, spike); });
    if (out_) out_->record_spike(spike, layers, operands);
  });
  observer_.on_verdict(spike);
  past_.spikes.push_back(spike.step);
  if (options_.on_spike == OnSpike::rollback) return roll_back(spike, first_bad_step);
  detector_.begin_spike(spike.step);
}

void Run::roll_back(const Spike& spike, int64_t first_bad_step) {
  const std::vector<int64_t> stored = checkpoints_->stored_steps();
  // Avoid the checkpoint of the step just before, whose update may be the cause, unless the run has gone back
  // to it already.
  auto target = std::ranges::find_if(stored, [&](int64_t step) {
    return step < first_bad_step - 1 || (step < first_bad_step && step <= past_.latest_rollback);
  });
  if (target == stored.end())
    target = std::ranges::find_if(stored, [&](int64_t step) { return step < first_bad_step; });
  if (past_.rollbacks >= options_.max_rollbacks || target == stored.end()) {
    if (out_)
      observer_.on_note(
          target == stored.end()
              ? "there is no checkpoint to roll back to"
              : message("not rolling back, because `max_rollbacks` {} is used up", options_.max_rollbacks));
    return detector_.begin_spike(spike.step);
  }
  const int64_t batches = 1 + (kRollbackMargin << std::min<int64_t>(past_.rollbacks, 10));
  const int64_t batch_size = task_.batch_from(engine_.samples()).samples();
  const int64_t next_sample = engine_.samples() + batches * batch_size;
  checkpoints_->go_to(*target, true);
  if (out_) {
    out_->history.spikes.back().rolled_back = true;
    observer_.on_note(fmt::format("rolled back to step {}, leaving out the {} batches that follow it",
                                  *target, ceil_div(next_sample - engine_.samples(), batch_size)));
  }
  begin_phase({.goes_back = true, .is_rollback = true, .skipped_samples = next_sample - engine_.samples()});
}

void Run::aside(FunctionRef<void()> measure) {
  earlier_peak_ = peak_bytes();
  measure();
  runtime_of(engine_.device()).allocator().forget_peak();
  lap_ = Clock::now();
}

Validation Run::validate() {
  const Batches batches = task_.validation();
  Validation validation{engine_.evaluate(batches, loss_), {}};
  for (const auto& [name, metric] : task_.metrics())
    validation.metrics[name] = engine_.evaluate(batches, metric).loss;
  if (out_) out_->log->add_validation(engine_.steps(), validation);
  return validation;
}

RunSummary Run::finish() {
  if (out_) out_->log->require_in_place();
  task_.save(world_, folder_);
  // The checkpoint comes after the model, which matters more if the disk has room for only one of them.
  if (options_.checkpoints.every > 0 && engine_.steps() > 0 && !role_.in_comparison) checkpoints_->save();
  checkpoints_->wait();
  const Validation validation = validate();
  RunSummary summary{.folder = folder_,
                     .steps = engine_.steps(),
                     .precision = options_.engine.precision.name,
                     .device = engine_.device(),
                     .parameters = task_.model().parameter_count(),
                     .ranks = world_.size(),
                     .val_loss = validation.loss.loss,
                     .metrics = validation.metrics,
                     .spikes = past_.spikes,
                     .skipped_steps = trainer_.control.read_state().skipped_steps,
                     .peak_bytes_per_rank = world_.communicator().host_max(peak_bytes()),
                     .cuda_graph = engine_.describe_cuda_graph()};
  if (out_) {
    const std::vector<double>& step_ms = out_->log->step_ms();
    if (terms_per_step_ == 0) terms_per_step_ = terms_in(task_.batch_from(0));
    summary.median_step_ms = median(step_ms);
    summary.tokens_per_s = 1000 * static_cast<double>(terms_per_step_ * std::ssize(step_ms)) /
                           std::reduce(step_ms.begin(), step_ms.end());
    out_->finish(summary);
  }
  const std::filesystem::path model = RunFolder::model_in(folder_);
  if (!validation.loss.non_finite.empty())
    throw Diverged(
        fmt::format("the validation loss of the model in {} is non-finite; the first non-finite tensor is {}",
                    model, validation.loss.non_finite));
  if (summary.steps > 0 && summary.skipped_steps == summary.steps) {
    // A loss scale may need a few steps to come down, so with loss scaling this is only a note.
    const std::string problem =
        fmt::format("every step was skipped for non-finite gradients, so {} has learnt nothing", model);
    if (!options_.engine.precision.loss_scaling) throw Diverged(problem);
    if (out_) observer_.on_note(message("{}; try a lower `loss_scale.initial`", problem));
  }
  return summary;
}

void Run::write_reports() {
  if (!out_) return;
  if (options_.report && !role_.in_comparison) write_report(folder_);
  if (profile_.steps == 0) return;
  Json summary;
  Trainer::run_on(engine_.device(),
                  [&] { summary = profile_.summary(engine_.device(), options_.engine.precision.compute); });
  write_file(folder_ / kProfileFile, to_text(summary, 2) + "\n");
}

}  // namespace mantissa
