#include "workflows/compare.h"

#include <algorithm>
#include <utility>

#include "analysis/estimates/memory.h"
#include "analysis/report.h"
#include "cli/run_display.h"
#include "cli/train_config.h"
#include "core/check.h"
#include "core/device_runtime.h"
#include "parallel/launcher.h"
#include "workflows/data_settings.h"
#include "workflows/idle_settings.h"
#include "workflows/job_board.h"
#include "workflows/precision_choice.h"
#include "workflows/report.h"
#include "workflows/run.h"
#include "workflows/text_task.h"

namespace mantissa::cli {
namespace {

using analysis::Verdict;

struct Arguments {
  std::string config_file;
  TrainConfig flags;
  bool json = false;
  bool unneeded = false;
};

constexpr int64_t kSeedsUntilInterval = 64;

class CompareDisplay final : public RunDisplay {
 public:
  // With runs side by side, their progress lines would overwrite each other, so it shows none.
  CompareDisplay(Status& status, bool shows_progress, std::function<void()> introduce)
      : RunDisplay(status, 0, 0), shows_progress_(shows_progress), introduce_(std::move(introduce)) {}

  void expect(const RunPlan& plan) {
    steps_ = plan.run.steps;
    tokens_per_step_ = plan.windows.batch * plan.windows.context;
  }

  void on_comparison_start() override { introduce_(); }
  void on_run_start(const std::string& name, int64_t seed, int64_t number, int64_t runs) override {
    label_ = fmt::format("run {}/{}  {}, seed {}  ", number, runs, name, seed);
    run_ = name;
    seed_ = seed;
    runs_to_come_ = runs - number;
    if (!shows_progress_) status_.say(label_ + "started");
  }
  void on_step(const StepReport& report) override {
    if (shows_progress_) RunDisplay::on_step(report);
  }
  void on_run_end(const RunSummary& summary) override {
    status_.say(fmt::format("{}validation loss {:.4f}", label_, summary.val_loss));
  }
  void on_run_diverged(const Diverged& reason) override {
    status_.say(fmt::format("{}diverged: {}", label_, reason.what()));
  }

 private:
  bool shows_progress_;
  std::function<void()> introduce_;
};

TrainConfig config_of_run(TrainConfig config, const std::string& precision, uint64_t seed) {
  config.clear_precisions();
  config.clear_seeds();
  config.clear_within();
  config.clear_vary();
  config.clear_until_interval();
  config.clear_jobs();
  config.clear_first_seed();
  config.clear_token_cost();
  config.set_precision(precision);
  config.set_seed(seed);
  config.set_report(true);
  return config;
}

// Prints the results, and reports the worst verdict through the exit status.
void print(const CompareResults& results, bool json, Status& status) {
  analysis::Setup setup;
  const analysis::Comparison comparison = read_comparison(results.folder, setup);
  status.clear_progress();
  json ? host().give(comparison.json(-1), results.folder) : fmt::print("{}", results.table);
  for (const std::string& note : json ? comparison.notes() : std::vector<std::string>()) status.say(note);
  require(std::fflush(stdout) == 0, "cannot write the results to standard output");
  status.say(fmt::format("report     {}", results.folder / analysis::kReportFile));
  Verdict worst = Verdict::within;
  const analysis::Comparison judged = comparison.at_best_rates().value_or(comparison);
  for (const analysis::Contender& contender : judged.contenders)
    worst = std::max(worst, judged.verdict(contender).value_or(worst));
  if (worst != Verdict::within) throw ExitStatus{worst == Verdict::outside ? 2 : 3};
}

// Makes the variants of a config. Those that read the same files in the same way share what they have opened.
class Variants : NonCopyable {
 public:
  Variants(const World& world, Device device, Status& status, CompareDisplay& display)
      : world_(world), device_(device), status_(status), display_(display) {}

  // Returns the baseline's task.
  std::unique_ptr<TextTask> add(const RunSettings& values, TrainConfig config,
                                Length length = Length::usual) try {
    const std::vector<Precision> precisions = precisions_listed(config);
    const TrainConfig of_baseline = config_of_run(config, precisions[0].name, 1);
    const TextInputs& inputs =
        inputs_.try_emplace(what_is_opened(config), of_baseline, world_, device_, status_.feedback())
            .first->second;
    auto task = std::make_unique<TextTask>(of_baseline, inputs, world_, device_);
    if (config.jobs() > 1 && !under_launcher()) {
      require_memory(device_,
                     estimates::training_memory(task->plan().workload(), device_, 1).total() *
                         static_cast<double>(config.jobs()),
                     1, "training side by side", "lower --jobs");
    }
    config.clear_epochs();
    config.set_steps(task->plan().run.steps);
    const auto make_task = [this, config, &inputs](const RunOptions& run) {
      auto made = std::make_unique<TextTask>(
          config_of_run(config, run.engine.precision.name, run.engine.seed), inputs, world_, device_);
      display_.expect(made->plan());
      return made;
    };
    all.push_back({values, task->plan().run, make_task, precisions, length});
    if (config.token_cost() && length == Length::usual) {
      const int64_t steps = config.steps();
      require(steps / 2 > config.warmup() && steps <= INT64_MAX / 2,
              "`token_cost` also trains for half the {} steps, which leaves no decay after a `warmup` of {}",
              steps, config.warmup());
      config.set_steps(steps / 2);
      add(values, config, Length::half);
      config.set_steps(2 * steps);
      add(values, config, Length::twice);
    }
    return task;
  } catch (const Error& error) {
    if (values.empty() || length != Length::usual) throw;
    fail("with --vary{}: {}", analysis::Contender::name_with("", values).substr(1), error.what());
  }

  std::vector<Variant> all;

 private:
  static std::string what_is_opened(const TrainConfig& config) {
    TrainConfig kept = config;
    for (int index = 0; index < TrainConfig::descriptor()->field_count(); ++index) {
      const auto* field = TrainConfig::descriptor()->field(index);
      if (!TextInputs::depends_on(field->name(), config))
        TrainConfig::GetReflection()->ClearField(&kept, field);
    }
    return kept.SerializeAsString();
  }

  const World& world_;
  Device device_;
  Status& status_;
  CompareDisplay& display_;
  std::map<std::string, TextInputs> inputs_;
};

CompareOptions options_of(const TrainConfig& config) {
  CompareOptions options{precisions_listed(config)};
  if (config.has_until_interval()) {
    options.until_interval = config.until_interval();
    options.seeds = kSeedsUntilInterval;
  }
  if (config.has_seeds()) options.seeds = config.seeds();
  if (config.has_first_seed()) options.first_seed = config.first_seed();
  if (config.has_within()) options.within = config.within();
  if (config.has_jobs()) options.jobs = config.jobs();
  options.settings = {{"--eval-tokens", std::to_string(config.eval_tokens())}};
  return options;
}

void compare(const Arguments& arguments, TrainConfig config, const World& world, bool& has_started) {
  CompareOptions options = options_of(config);
  const std::vector<Combination> combinations = combinations_of(config);
  set_timeout(config.timeout());
  const Device device = choose_hardware(world, config);
  require(options.jobs == 1 || world.size() > 1 || host().may_fork(),
          "Python cannot fork these {} jobs; give `jobs` as a keyword, which starts a process for them",
          options.jobs);
  const World own(world, JobBoard::checked(options.jobs, world, device), device);
  Status status(world), status_of_job(own);
  std::unique_ptr<TextTask> first;
  std::vector<std::string> idle;
  CompareDisplay display(status_of_job, options.jobs == 1, [&] {
    has_started = true;
    status.say("model      " + first->describe_model());
    status.say("data       " + first->describe_data());
    status.say_hardware(device, config.device());
    if (options.jobs > 1)
      status.say(fmt::format("jobs       {} side by side, each on {}", options.jobs,
                             describe_hardware(own, device)));
    status.notes(first->notes_on_data());
    status.note_idle(config.seed() != 1, "--seed", "the seeds start at --first-seed");
    status.note_idle(arguments.flags.has_precision(), "--precision", "the runs take those of --precisions");
    status.note_idle(
        options.until_interval && std::cmp_less_equal(options.seeds, analysis::kLeastValuesToStop),
        "--until-interval",
        "stopping before 8 seeds would make the intervals too narrow, and --seeds allows no more");
    status.notes(idle);
    for (auto [name, value] : combinations[0].values) {
      const std::string flag = "--" + name;
      std::ranges::replace(name, '-', '_');
      const auto* field = TrainConfig::descriptor()->FindFieldByName(name);
      status.note_idle(
          !field->is_repeated() && TrainConfig::GetReflection()->HasField(arguments.flags, field), flag,
          "--vary gives its values");
    }
  });
  Variants variants(own, device, status, display);
  for (const auto& [values, varied] : combinations) {
    std::unique_ptr<TextTask> task = variants.add(values, varied);
    std::ranges::copy_if(
        notes_on_idle_settings(task->resolved_config(), task->plan(), precisions_listed(varied)),
        std::back_inserter(idle),
        [&](const std::string& note) { return std::ranges::count(idle, note) == 0; });
    if (!first) first = std::move(task);
  }
  options.variants = variants.all;
  options.run = first->plan().run;
  if (config.vary().empty()) {
    config.clear_epochs();
    config.set_steps(options.run.steps);
  }
  options.config = config_to_repeat(config);
  const CompareResults results = compare(world, options.variants[0].make_task, options, display);
  host().throw_if_interrupted();
  if (world.is_first()) print(results, arguments.json, status);
}

void compare(const Arguments& arguments, const World& world) {
  const ConfigFile merged(arguments.config_file, arguments.flags);
  merged.locating_errors([&](bool& has_started) {
    compare(arguments, continuing_its_data_format(merged.config()), world, has_started);
  });
}

}  // namespace

Command compare_command() {
  const auto arguments = std::make_shared<Arguments>();
  std::vector<Flag> flags;
  for (const char* field :
       {"precisions", "seeds", "first_seed", "until_interval", "within", "vary", "token_cost", "jobs"})
    flags.push_back(config_flag(field, arguments->flags));
  std::ranges::move(train_flags(arguments->flags), std::back_inserter(flags));
  flags.push_back(
      flag("--config", "FILE", "settings in Protobuf text; flags override them", arguments->config_file));
  flags.push_back(
      flag("--resume", "accepted; a comparison always continues what --out holds", arguments->unneeded));
  flags.push_back(flag("--json", "print compare.json", arguments->json));
  return {"compare", "Train in several precisions with paired seeds, and judge their gaps in loss",
          "mantissa compare --data input.txt --precisions fp32,mxfp8,nvfp4 --seeds 3 --within 1 --out study",
          std::move(flags), [arguments](const World& world) { compare(*arguments, world); }};
}

}  // namespace mantissa::cli
