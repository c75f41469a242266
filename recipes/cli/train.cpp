#include <algorithm>
#include <cmath>
#include <numeric>

#include <utility>
#include "core/check.h"
#include "core/host_device.h"
#include "core/text.h"
#include "kernels/attention.h"
#include "recipes/cli/flag_values.h"
#include "recipes/cli/run_folder.h"
#include "recipes/cli/run_plan.h"
#include "recipes/cli/status.h"

namespace mantissa::cli {
namespace {

struct Data {
  Corpus training, validation;
};

Data open_data(const TrainConfig& config, const RunPlan& plan) {
  const CorpusOptions options{plan.model.vocab, !plan.folder || !plan.folder->has_tokenizer()};
  const Corpus all({config.data().begin(), config.data().end()}, options);
  if (config.val_data().empty()) return {all.training_part(), all.validation_part()};
  return {all, Corpus({config.val_data().begin(), config.val_data().end()}, options)};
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
        plan_(config, world, device),
        data_(open_data(config, plan_)),
        training_(data_.training, plan_.windows),
        validation_(consecutive_windows(data_.validation, plan_.windows, config.eval_tokens())),
        model_(plan_.model),
        engine_(world, with_weights(model_, plan_), plan_.engine),
        paths_(describe_paths()) {
    world.communicator().gather("");  // a rank that has failed by now leaves no folder behind
    if (world.is_first()) out_.emplace(config.out(), config_to_repeat(config));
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
    }
    log_unlogged();
  }

  void finish(bool json) {
    if (out_)
      save_model(model_, out_->model_path(),
                 {.extras = plan_.folder ? plan_.folder->extras() : FolderExtras()});
    const Evaluation validation = validate();
    const RunSummary summary = summarize(validation);
    if (!out_) return;
    out_->finish(summary);
    require(validation.non_finite.empty(),
            "the validation loss of the model in {} is non-finite; the first non-finite tensor is {}",
            out_->model_path(), validation.non_finite);
    if (summary.steps > 0 && summary.skipped_steps == summary.steps) {
      // A loss scale may need a few steps to come down, so there it is no failure.
      const std::string problem = fmt::format(
          "every step was skipped for non-finite gradients, so {} has learnt nothing", out_->model_path());
      require(plan_.engine.precision.loss_scaling, "{}", problem);
      status_.say("note       " + problem + "; try a lower --loss-scale");
    }
    if (json) return fmt::print("{}", summary.json(-1));
    if (summary.steps > 0) {
      status_.say(fmt::format("trained    {} ({} skipped), {:.1f} ms each, peak memory {} per rank",
                              counted(summary.steps, "step"), summary.skipped_steps, summary.median_step_ms,
                              describe_bytes(static_cast<double>(summary.peak_bytes_per_rank))));
    }
    fmt::print("validation loss {:.4f}\nmodel saved in {}\n", validation.loss, out_->model_path());
  }

 private:
  double tokens_per_step() const { return static_cast<double>(plan_.windows.batch * plan_.windows.context); }

  // On a GPU this also loads the libraries, and so finds what is wrong with them.
  std::vector<std::string> describe_paths() const {
    std::vector<std::string> lines = engine_.describe_gemms();
    const int64_t share = ceil_div(plan_.windows.batch, world_.size());
    const int64_t pass = plan_.engine.micro_batch > 0 ? std::min(share, plan_.engine.micro_batch) : share;
    lines.push_back("attention: " +
                    kernels::attention_path({pass, plan_.windows.context}, plan_.engine.precision.compute,
                                            {plan_.model.attention_heads()}, engine_.device()));
    return lines;
  }

  // A GPU's step is logged once the next one is queued, so that it never runs out of work.
  void step() {
    std::optional<StepReport> report;
    try {
      report = engine_.step(training_.at(engine_.steps()), loss_);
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

  void log(const StepReport& report) {
    skipped_steps_ = report.skipped_steps();  // waits for the step
    // Laps join end to end, so each also holds the logging of the step before.
    const auto previous = std::exchange(lap_, Clock::now());
    const double step_seconds = std::chrono::duration<double>(lap_ - previous).count();
    step_ms_.push_back(step_seconds * 1000);
    if (out_) out_->log_step(report, step_ms_.back(), tokens_per_step() / step_seconds);
    if (!status_.progress_is_due() && report.step() > 1 && report.step() < config_.steps()) return;
    const double pace = seconds_since(start_) / static_cast<double>(report.step());
    status_.show_progress(
        fmt::format("step {}/{}  loss {:.4f}  {} tokens/s  {} left{}", report.step(), config_.steps(),
                    report.loss(), with_commas(std::llround(tokens_per_step() / pace)),
                    describe_duration(pace * static_cast<double>(config_.steps() - report.step())),
                    skipped_steps_ > 0 ? fmt::format("  {} skipped", skipped_steps_) : ""));
  }

  Evaluation validate() {
    Evaluation validation = engine_.evaluate(validation_, loss_);
    if (out_) out_->log_validation(engine_.steps(), validation);
    return validation;
  }

  RunSummary summarize(const Evaluation& validation) const {
    int64_t peak = 0;
    for (const std::string& bytes :
         world_.communicator().gather(std::to_string(memory_use(engine_.device()).peak_bytes))) {
      peak = std::max<int64_t>(peak, std::stoll(bytes));
    }
    const double seconds = std::reduce(step_ms_.begin(), step_ms_.end()) / 1000;
    return {.precision = plan_.engine.precision.name,
            .device = engine_.device(),
            .parameters = model_.parameter_count(),
            .steps = engine_.steps(),
            .ranks = world_.size(),
            .val_loss = validation.loss,
            .median_step_ms = median(step_ms_),
            .tokens_per_s = tokens_per_step() * static_cast<double>(engine_.steps()) / seconds,
            .skipped_steps = skipped_steps_,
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
  LossFunction loss_ = [this](const Batch& batch) {
    return cross_entropy(model_(batch.inputs), batch.targets);
  };
  std::optional<RunFolder> out_;
  Clock::time_point start_, lap_;
  std::optional<StepReport> unlogged_;
  std::vector<double> step_ms_;
  int64_t skipped_steps_ = 0;
};

struct Arguments {
  std::string config_file;
  TrainConfig flags;
  bool json = false;
};

void train(const Arguments& arguments, const World& world) {
  const MergedConfig merged(arguments.config_file, arguments.flags);
  const TrainConfig& config = merged.config();
  std::optional<Run> run;
  try {
    const Device device = choose_hardware(
        world, config.device(), config.has_threads() ? std::optional(config.threads()) : std::nullopt);
    if (world.is_first() && !config.out().empty()) RunFolder::require_unused(config.out());
    run.emplace(config, world, device);
  } catch (const Error& error) {
    throw Error(merged.with_lines(error.what()));
  }
  run->introduce();
  run->train();
  run->finish(arguments.json);
}

}  // namespace

Command train_command() {
  const auto arguments = std::make_shared<Arguments>();
  std::vector<Flag> flags = train_flags(arguments->flags);
  flags.push_back(
      flag("--config", "FILE", "settings in Protobuf text; flags override them", arguments->config_file));
  flags.push_back(flag("--json", "print the summary as JSON", arguments->json));
  return {"train", "Train a language model",
          "mpirun -n 2 mantissa train --data input.txt --precision mxfp8 --out run", std::move(flags),
          [arguments](const World& world) { train(*arguments, world); }};
}

}  // namespace mantissa::cli
