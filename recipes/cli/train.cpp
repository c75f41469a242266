#include <algorithm>
#include <cmath>
#include <numeric>
#include <utility>

#include "core/check.h"
#include "core/device_runtime.h"
#include "core/text.h"
#include "kernels/attention.h"
#include "kernels/threads.h"
#include "recipes/cli/flag_values.h"
#include "recipes/cli/run_folder.h"
#include "recipes/cli/run_plan.h"
#include "recipes/cli/status.h"
#include "recipes/estimates/memory.h"

namespace mantissa::cli {
namespace {

// Names, plans and tape entries, which count for a model that is very deep and narrow.
constexpr double kBookkeepingPerLayer = 16 << 10;

struct Data {
  Corpus training, validation;
};

Data open_data(const TrainConfig& config, const RunPlan& plan) {
  const CorpusOptions options{plan.model.vocab, !plan.folder || !plan.folder->has_tokenizer()};
  const Corpus all({config.data().begin(), config.data().end()}, options);
  if (config.val_data().empty()) return {all.training_part(), all.validation_part()};
  return {all, Corpus({config.val_data().begin(), config.val_data().end()}, options)};
}

RunPlan plan_that_fits(const TrainConfig& config, const World& world, Device device) {
  RunPlan plan(config, world.size(), device);
  const estimates::Memory needed = estimates::training_memory(plan.workload(), device, thread_count());
  const double on_host =
      device == Device::cpu ? kBookkeepingPerLayer * static_cast<double>(plan.model.layers) : 0;
  require_memory(
      device, needed.total() + on_host, world.communicator().ranks_on_node(), "training",
      fmt::format(
          "weights and optimiser take {} (see --shard, --width, --layers and --vocab), and the batch and "
          "activations {} (see --recompute, --batch, --micro-batch and --context); `mantissa plan` finds a "
          "layout that fits",
          describe_bytes(needed.total() + on_host - needed.activations), describe_bytes(needed.activations)));
  return plan;
}

Transformer& with_weights(Transformer& model, const RunPlan& plan) {
  if (plan.folder) plan.folder->load_into(model);
  return model;
}

double median(std::vector<double> values) {
  if (values.empty()) return NAN;
  std::ranges::sort(values);
  return (values[values.size() / 2] + values[(values.size() - 1) / 2]) / 2;
}

// Everything that can be refused is refused while this is built, and the output folder is made last.
class Run {
 public:
  Run(const TrainConfig& config, const World& world, Device device)
      : config_(config),
        world_(world),
        status_(world),
        plan_(plan_that_fits(config, world, device)),
        data_(open_data(config, plan_)),
        training_(data_.training, plan_.windows),
        validation_(consecutive_windows(data_.validation, plan_.windows, config.eval_tokens())),
        model_(plan_.model),
        engine_(world, with_weights(model_, plan_), plan_.engine),
        paths_(describe_paths()),
        settings_(plan_.settings(config, data_.training)) {
    world.communicator().largest(0);  // a rank that has failed by now leaves no folder behind
  }

  void open_folder(bool resume, bool allow_changes) {
    const Communicator& ranks = world_;
    folder_ = ranks.gather(world_.is_first() && config_.out().empty() ? RunFolder::create_next().native()
                                                                      : config_.out())[0];
    checkpoints_.emplace(
        engine_, folder_,
        CheckpointOptions{.every = config_.save_every(),
                          .keep = config_.keep(),
                          .settings = settings_,
                          .allow_changes = allow_changes,
                          .before_save = [this] { sync_logs(); },
                          .say = [this](const std::string& line) { status_.say("note       " + line); }});
    if (resume) first_step_ = checkpoints_->resume_or_start();
    require(first_step_ <= config_.steps(), "the run in {} has made {} steps, which is more than --steps {}",
            folder_, first_step_, config_.steps());
    if (!world_.is_first()) return;
    if (!resume) RunFolder::require_unused(folder_);  // again, now that it is locked
    if (first_step_ == 0 && !allow_changes) RunFolder::require_repeat(folder_, config_);
    out_.emplace(folder_, config_to_repeat(config_), first_step_);
  }

  void introduce() {
    status_.say(fmt::format("model      {}, {}, width {}, context {}; {} parameters",
                            name_of(plan_.model.arch), counted(plan_.model.layers, "layer"),
                            plan_.model.width, plan_.windows.context, with_commas(model_.parameter_count())));
    status_.say(fmt::format("data       {} {} to train on, {} held out", with_commas(data_.training.size()),
                            data_.training.units(), with_commas(data_.validation.size())));
    status_.say("precision  " + plan_.engine.precision.name);
    for (const std::string& line : paths_) status_.say("           " + line);
    status_.say_hardware(engine_.device(), config_.device());
    if (world_.size() > 1 || plan_.engine.layout.recompute)
      status_.say("layout     " + describe(plan_.engine.layout, world_.size()));
    if (!plan_.folder) return;
    for (const std::string& note : plan_.folder->notes()) status_.say("note       " + note);
  }

  void train() {
    start_ = lap_ = Clock::now();
    while (engine_.steps() < config_.steps()) {
      step();
      if (config_.eval_every() > 0 && engine_.steps() % config_.eval_every() == 0 &&
          engine_.steps() < config_.steps()) {
        log_unlogged();
        status_.say(fmt::format("step {}  validation loss {:.4f}", engine_.steps(), validate().loss));
        lap_ = Clock::now();
      }
      checkpoints_->save_if_due();
      if (std::exchange(has_saved_, false)) lap_ = Clock::now();
    }
    log_unlogged();
  }

  void finish(bool json) {
    const std::filesystem::path model_path = RunFolder::model_in(folder_);
    save_model(world_, model_, model_path,
               {.extras = plan_.folder ? plan_.folder->extras() : FolderExtras()});
    // After the model, which is what matters if the disk has room for only one.
    if (config_.save_every() > 0 && engine_.steps() > 0) checkpoints_->save();
    const Evaluation validation = validate();
    const int64_t peak_bytes = world_.communicator().largest(memory_use(engine_.device()).peak_bytes);
    if (!out_) return;
    const RunSummary summary = summarize(validation, peak_bytes);
    out_->finish(summary);
    require(validation.non_finite.empty(),
            "the validation loss of the model in {} is non-finite; the first non-finite tensor is {}",
            model_path, validation.non_finite);
    if (summary.steps > 0 && summary.skipped_steps == summary.steps) {
      // A loss scale may need a few steps to come down, so there it is no failure.
      const std::string problem = fmt::format(
          "every step was skipped for non-finite gradients, so {} has learnt nothing", model_path);
      require(plan_.engine.precision.loss_scaling, "{}", problem);
      status_.say("note       " + problem + "; try a lower --loss-scale");
    }
    if (json) return fmt::print("{}", summary.json(-1));
    if (summary.steps > 0) {
      status_.say(fmt::format("trained    {} ({} skipped), {:.1f} ms each, peak memory {} per rank",
                              counted(summary.steps, "step"), summary.skipped_steps, summary.median_step_ms,
                              describe_bytes(static_cast<double>(summary.peak_bytes_per_rank))));
    }
    fmt::print("validation loss {:.4f}\nmodel saved in {}\n", validation.loss, model_path);
  }

 private:
  double tokens_per_step() const { return static_cast<double>(plan_.windows.batch * plan_.windows.context); }

  // On a GPU this also loads the libraries, and so finds what is wrong with them.
  std::vector<std::string> describe_paths() const {
    std::vector<std::string> lines = engine_.describe_gemms();
    const Heads heads = plan_.model.attention_heads();
    const int64_t parts = plan_.engine.layout.tensor_parallel;
    lines.push_back("attention: " +
                    kernels::attention_path(
                        {plan_.workload().pass(), plan_.windows.context}, plan_.engine.precision.compute,
                        {{heads.queries / parts, heads.keys / parts, heads.size}}, engine_.device()));
    return lines;
  }

  // A GPU's step is logged once the next one is queued, so that it never runs out of work.
  void step() {
    std::optional<StepReport> report;
    try {
      report = engine_.step(training_.from_sample(engine_.samples()), loss_);
    } catch (const Error&) {
      log_unlogged();
      throw;
    }
    log_unlogged();
    unlogged_ = report;
    if (engine_.device() == Device::cpu) log_unlogged();
  }

  void log_unlogged() {
    if (const auto report = std::exchange(unlogged_, std::nullopt)) log(*report);
  }

  void sync_logs() {
    log_unlogged();
    if (out_) out_->sync();
    has_saved_ = true;
  }

  void log(const StepReport& report) {
    const int64_t skipped_steps = report.skipped_steps();  // waits for the step
    // Laps join end to end, so each also holds the logging of the step before.
    const auto previous = std::exchange(lap_, Clock::now());
    const double step_seconds = std::chrono::duration<double>(lap_ - previous).count();
    if (out_) out_->log_step(report, step_seconds * 1000, tokens_per_step() / step_seconds);
    if (!status_.progress_is_due() && report.step() > first_step_ + 1 && report.step() < config_.steps())
      return;
    const double pace = seconds_since(start_) / static_cast<double>(report.step() - first_step_);
    status_.show_progress(
        fmt::format("step {}/{}  loss {:.4f}  {} tokens/s  {} left{}", report.step(), config_.steps(),
                    report.loss(), with_commas(std::llround(tokens_per_step() / pace)),
                    describe_duration(pace * static_cast<double>(config_.steps() - report.step())),
                    skipped_steps > 0 ? fmt::format("  {} skipped", skipped_steps) : ""));
  }

  Evaluation validate() {
    Evaluation validation = engine_.evaluate(validation_, loss_);
    if (out_) out_->log_validation(engine_.steps(), validation);
    return validation;
  }

  RunSummary summarize(const Evaluation& validation, int64_t peak) const {
    const std::vector<double>& step_ms = out_->step_ms();
    const double seconds = std::reduce(step_ms.begin(), step_ms.end()) / 1000;
    return {.precision = plan_.engine.precision.name,
            .device = engine_.device(),
            .parameters = model_.parameter_count(),
            .steps = engine_.steps(),
            .ranks = world_.size(),
            .val_loss = validation.loss,
            .median_step_ms = median(step_ms),
            .tokens_per_s = tokens_per_step() * static_cast<double>(step_ms.size()) / seconds,
            .skipped_steps = out_->skipped_steps(),
            .peak_bytes_per_rank = peak};
  }

  const TrainConfig& config_;
  const World& world_;
  Status status_;
  RunPlan plan_;
  Data data_;
  TrainingWindows training_;
  Batches validation_;
  Transformer model_;
  Engine engine_;
  std::vector<std::string> paths_;
  RunSettings settings_;
  LossFunction loss_ = [this](const Batch& batch) {
    return cross_entropy(model_(batch.inputs), batch.targets);
  };
  std::filesystem::path folder_;
  std::optional<Checkpoints> checkpoints_;
  std::optional<RunFolder> out_;
  Clock::time_point start_, lap_;
  std::optional<StepReport> unlogged_;
  int64_t first_step_ = 0;
  bool has_saved_ = false;
};

struct Arguments {
  std::string config_file;
  TrainConfig flags;
  bool resume = false;
  bool allow_changes = false;
  bool json = false;
};

void train(const Arguments& arguments, const World& world) {
  const MergedConfig merged(arguments.config_file, arguments.flags);
  const TrainConfig& config = merged.config();
  std::optional<Run> run;
  try {
    set_timeout(config.timeout());
    require(!arguments.resume || !config.out().empty(),
            "--resume needs the run's folder; name it with --out");
    const Device device = choose_hardware(
        world, config.device(), config.has_threads() ? std::optional(config.threads()) : std::nullopt);
    if (world.is_first() && !config.out().empty() && !arguments.resume)
      RunFolder::require_unused(config.out());
    run.emplace(config, world, device);
  } catch (const Error& error) {
    throw Error(merged.with_lines(error.what()));
  }
  run->introduce();
  run->open_folder(arguments.resume, arguments.allow_changes);
  run->train();
  run->finish(arguments.json);
}

}  // namespace

Command train_command() {
  const auto arguments = std::make_shared<Arguments>();
  std::vector<Flag> flags = train_flags(arguments->flags);
  flags.push_back(
      flag("--config", "FILE", "settings in Protobuf text; flags override them", arguments->config_file));
  flags.push_back(flag("--resume", "continue from the newest whole checkpoint in --out, if there is one",
                       arguments->resume));
  flags.push_back(flag("--allow-changes", "resume although the data, the precision or the optimiser differs",
                       arguments->allow_changes));
  flags.push_back(flag("--json", "print the summary as JSON", arguments->json));
  return {"train", "Train a language model",
          "mpirun -n 2 mantissa train --data input.txt --precision mxfp8 --out run", std::move(flags),
          [arguments](const World& world) { train(*arguments, world); }};
}

}  // namespace mantissa::cli
