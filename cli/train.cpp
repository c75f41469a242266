#include "analysis/report.h"
#include "cli/run_display.h"
#include "cli/train_config.h"
#include "core/check.h"
#include "workflows/data_settings.h"
#include "workflows/idle_settings.h"
#include "workflows/repeat.h"
#include "workflows/text_task.h"

namespace mantissa::cli {
namespace {

struct Arguments {
  std::string config_file, repeat;
  TrainConfig flags;
  bool resume = false, allow_changes = false, profile = false, json = false;
};

class TrainDisplay final : public RunDisplay {
 public:
  TrainDisplay(Status& status, const TrainConfig& config, const TextTask& task, bool& has_started)
      : RunDisplay(status, config.steps(), task.plan().windows.batch * task.plan().windows.context),
        config_(config),
        task_(task),
        has_started_(has_started) {}

  void on_start(const Engine& engine) override {
    const RunPlan& plan = task_.plan();
    const EngineOptions& options = plan.run.engine;
    std::vector<std::string> paths = engine.describe_gemms();
    paths.push_back("attention: " + task_.describe_attention(engine.device()));
    has_started_ = true;
    status_.say("model      " + task_.describe_model());
    if (plan.lora) status_.say("adapters   " + task_.describe_adapters());
    status_.say("data       " + task_.describe_data());
    if (const std::string sample = task_.describe_sample(); !sample.empty())
      status_.say("sample     " + sample + "\n           (the targets are in «»)");
    status_.say("precision  " + options.precision.name);
    for (const std::string& line : paths) status_.say("           " + line);
    status_.say_hardware(engine.device(), config_.device());
    if (plan.ranks > 1 || options.layout.recompute)
      status_.say("layout     " + describe(options.layout, plan.ranks));
    if (plan.folder) status_.notes(plan.folder->notes());
    if (plan.folder) status_.notes(plan.folder->training_notes());
    status_.notes(task_.notes_on_data());
    status_.notes(notes_on_idle_settings(config_, plan, {options.precision}));
    RunDisplay::on_start(engine);
  }

  void on_validation(int64_t step, const Validation& validation) override {
    status_.say(fmt::format("step {}  validation loss {:.4f}", step, validation.loss.loss));
  }

 private:
  const TrainConfig& config_;
  const TextTask& task_;
  bool& has_started_;
};

void print(const RunSummary& summary, const RunPlan& plan, bool profiles, Status& status) {
  if (summary.steps > 0) {
    status.say(fmt::format("trained    {} ({} skipped), {:.1f} ms each, peak memory {} per rank",
                           counted(summary.steps, "step"), summary.skipped_steps, summary.median_step_ms,
                           describe_bytes(static_cast<double>(summary.peak_bytes_per_rank))));
  }
  if (!summary.cuda_graph.empty() && !profiles) status.say("           " + summary.cuda_graph);
  fmt::print("validation loss {:.4f}\n{} saved in {}\n", summary.val_loss, plan.draft ? "head" : "model",
             plan.draft ? RunFolder::draft_in(summary.folder) : RunFolder::model_in(summary.folder));
  if (plan.lora)
    fmt::print("adapter saved in {}; that model has it merged already\n",
               RunFolder::adapter_in(summary.folder));
  if (profiles) print_table(analysis::profile_table(read_json_object(summary.folder / kProfileFile)));
}

void train(const Arguments& arguments, const World& world, const RepeatedPhase& phase, bool& has_started) {
  const TrainConfig config = phase.resumes ? continuing_its_data_format(phase.config) : phase.config;
  set_timeout(config.timeout());
  const Device device = choose_hardware(world, config);
  Status status(world);
  // The run checks this too, but only after the data has been read.
  if (world.is_first()) RunFolder::require_usable(config.out(), phase.resumes);
  const TextInputs inputs(config, world, device, status.feedback());
  TextTask task(config, inputs, world, device);
  RunOptions options = task.plan().run;
  options.resume = phase.resumes;
  options.checkpoints.allow_changes = phase.changes_settings;
  options.profile = arguments.profile;
  TrainDisplay display(status, task.resolved_config(), task, has_started);
  const RunSummary summary = Run(world, task, options, display, phase.role).run();
  status.clear_progress();
  if (summary.stopped && host().is_interrupted())
    status.say(fmt::format("stopped    after step {}; to continue, resume the run in {}", summary.steps,
                           summary.folder));
  if (!world.is_first() || summary.stopped) return;
  arguments.json ? host().give(summary.json(-1), summary.folder)
                 : print(summary, task.plan(), options.profile && display.has_stepped(), status);
  if (options.report) status.say(fmt::format("report     {}", summary.folder / analysis::kReportFile));
}

void repeat(const Arguments& arguments, const World& world) {
  TrainConfig others = arguments.flags;
  others.clear_out();
  require(arguments.config_file.empty() && settings_that_differ({}, others).empty() && !others.has_steps() &&
              !others.has_epochs() && !others.has_from_step(),
          "--repeat takes the run's own settings, so give it only --out and flags that do not change what is "
          "trained");
  for (RepeatedPhase phase :
       phases_to_repeat(world, arguments.repeat, arguments.flags.out(), arguments.resume)) {
    phase.config.MergeFrom(others);
    bool has_started = false;
    train(arguments, world, phase, has_started);
    host().throw_if_interrupted();
  }
}

void train(const Arguments& arguments, const World& world) {
  if (!arguments.repeat.empty()) return repeat(arguments, world);
  const ConfigFile merged(arguments.config_file, arguments.flags);
  Status(world).note_idle(arguments.allow_changes && !arguments.resume, "--allow-changes",
                          "there is no --resume");
  merged.locating_errors([&](bool& has_started) {
    train(arguments, world, {merged.config(), {}, arguments.resume, arguments.allow_changes}, has_started);
  });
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
  flags.push_back(flag("--repeat", "DIR",
                       "repeat that run, with each of its changes and rollbacks at its step",
                       arguments->repeat));
  flags.push_back(
      flag("--profile", "time each kernel beside its limit, and write profile.json", arguments->profile));
  flags.push_back(flag("--json", "print the summary as JSON", arguments->json));
  return {"train", "Train a language model",
          "mpirun -n 2 mantissa train --data input.txt --precision mxfp8 --out run", std::move(flags),
          [arguments](const World& world) { train(*arguments, world); }};
}

}  // namespace mantissa::cli
