#include "workflows/compare.h"

#include <algorithm>

#include "analysis/recipe_words.h"
#include "autograd/precision_plan.h"
#include "core/check.h"
#include "core/text.h"
#include "parallel/together.h"
#include "workflows/comparison_folder.h"
#include "workflows/job_board.h"
#include "workflows/report.h"
#include "workflows/run.h"

namespace mantissa {
namespace {

using analysis::RunRecord;

constexpr int64_t kMaxRuns = 1'000'000;

void validate(const CompareOptions& options) {
  require(!options.precisions.empty(), "there are no `precisions` to compare");
  for (const Precision& precision : options.precisions) {
    require(!precision.name.empty() &&
                std::ranges::count(options.precisions, precision.name, &Precision::name) == 1,
            "each of the `precisions` needs a name of its own, unlike '{}'", precision.name);
  }
  require(options.seeds >= 1 && options.seeds <= kMaxSeeds, "`seeds` must be from 1 to {}, not {}", kMaxSeeds,
          options.seeds);
  require(options.first_seed >= 0 && options.first_seed <= INT32_MAX,
          "`first_seed` must be from 0 to {}, not {}", INT32_MAX, options.first_seed);
  const double within = options.within.value_or(0), width = options.until_interval.value_or(1);
  require(within >= 0 && std::isfinite(within), "`within` must be a percentage from 0 up, not {}", within);
  require(width > 0 && std::isfinite(width), "`until_interval` must be a number of points above 0, not {}",
          width);
  require(!options.run.from_step && options.run.skip_batches == 0,
          "`from_step` and `skip_batches` are for one run; give them to `mantissa train`, with that run's "
          "folder");
}

// Trains every precision in every variant with every seed. The constructor does all validation, before any
// run starts.
class Study {
 public:
  Study(const World& world, const TaskFactory& make_task, const CompareOptions& options,
        CompareObserver& observer)
      : world_(world),
        options_(options),
        observer_(observer),
        device_(world.choose_device(options.run.engine.device)),
        board_(world, options.jobs, device_) {
    validate(options);
    settings_ = {.seeds = options.seeds,
                 .within = options.within,
                 .first_seed = options.first_seed,
                 .until_interval = options.until_interval};
    for (const Variant& variant :
         options.variants.empty() ? std::vector{Variant{.run = options.run}} : options.variants)
      add(variant, variant.make_task ? variant.make_task : make_task);
    require(runs() <= kMaxRuns, "a comparison has at most {} runs, not {}", kMaxRuns, runs());
    RunSettings shared{{"--seeds", fmt::to_string(options.seeds)},
                       {"--first-seed", fmt::to_string(options.first_seed)},
                       {"--until-interval", fmt::to_string(options.until_interval.value_or(0))}};
    for (const ComparisonSettings::Entry& entry : settings_.precisions)
      shared.emplace_back("--precisions", name_of(entry));
    require_same_on_all_ranks(world, shared);
  }

  CompareResults run() {
    folder_ = RunFolder::chosen(world_, options_.run.out);
    on_first_rank(world_, [&] { out_.emplace(folder_, settings_, options_.config); });
    observer_.on_comparison_start();
    on_first_rank(world_, [&] { take_stock(); });
    board_.run(folder_, [&] { train(); });
    return out_ ? conclude() : CompareResults{folder_};
  }

 private:
  // One precision in one variant. It has the entry at the same index of the settings.
  struct Arm {
    RunOptions run;
    TaskFactory make_task;
  };

  static std::string name_of(const ComparisonSettings::Entry& entry) {
    return analysis::Contender::name_with(entry.name, entry.values) +
           std::array{"", ", half the steps", ", twice the steps"}[static_cast<size_t>(entry.length)];
  }

  // Runs are numbered with all arms of one seed before the next, so that drift in machine speed affects them
  // equally.
  int64_t runs() const { return options_.seeds * std::ssize(arms_); }
  size_t arm_of(int64_t number) const { return number % std::ssize(arms_); }

  RunOptions options_of(int64_t number) const {
    RunOptions run = arms_[arm_of(number)].run;
    const int64_t seed = options_.first_seed + number / std::ssize(arms_);
    run.engine.seed = seed;
    run.out = ComparisonFolder::run_in(folder_, settings_.precisions[arm_of(number)], seed);
    return run;
  }

  void add(const Variant& variant, const TaskFactory& make_task) {
    const std::vector<Precision>& precisions =
        variant.precisions.empty() ? options_.precisions : variant.precisions;
    require(std::ranges::equal(precisions, options_.precisions, {}, &Precision::name, &Precision::name),
            "a variant's precisions must have the comparison's names");
    for (const Precision& precision :
         std::span(precisions).first(variant.length == Length::usual ? precisions.size() : 1)) {
      RunOptions run = variant.run;
      run.engine.precision = precision;
      run.engine.seed = options_.first_seed;
      run.report = run.resume = true;
      run.checkpoints.allow_changes = false;
      run.out = ComparisonFolder::run_in(options_.run.out, {.name = precision.name, .values = variant.values},
                                         options_.first_seed);
      run.validate();
      const std::unique_ptr<TrainingTask> task = make_task(run);
      PrecisionPlan(precision, task->model().parameters(), device_).describe();
      const ComparisonSettings::Entry entry{precision.name, fixed_settings(*task, run),
                                            analysis::in_words(precision), variant.values, variant.length};
      require(std::ranges::count(settings_.precisions, name_of(entry), name_of) == 0,
              "the comparison has {} twice", name_of(entry));
      if (arms_.empty()) settings_.setup = task->describe();
      settings_.precisions.push_back(entry);
      arms_.push_back({run, make_task});
      // Build an engine and discard it, to catch the errors that only an engine finds.
      if (&precision == precisions.data()) Engine(board_.own(), task->model(), run.engine);
    }
  }

  // What must stay the same when runs are added to the folder.
  RunSettings fixed_settings(TrainingTask& task, const RunOptions& run) const {
    RunSettings own = guarded_settings(task, run);
    // The seeds are recorded for the whole comparison.
    std::ranges::find(own, "--seed", &RunSettings::value_type::first)->second = "1";
    own.insert(own.end(), options_.settings.begin(), options_.settings.end());
    // The layout may change between runs, since it moves a loss only by rounding.
    std::ranges::copy_if(free_settings(run), std::back_inserter(own), [](const auto& setting) {
      return std::ranges::count(std::array{"--steps", "--loss-scale", "--max-skips", "--gradient-wire"},
                                setting.first) > 0;
    });
    own.emplace_back("--on-spike", run.on_spike == OnSpike::warn
                                       ? "warn"
                                       : fmt::format("rollback, {} times at most", run.max_rollbacks));
    own.emplace_back("the learning rate halfway",
                     fmt::format("{:.9g}", run.engine.optimizer.lr(run.steps / 2 + 1)));
    return own;
  }

  void take_stock() {
    const int64_t wanted = wanted_runs();
    int64_t done = 0;
    for (int64_t number = 0; number < wanted; ++number) {
      const RunOptions run = options_of(number);
      if (!RunRecord::has_ended_in(run.out)) continue;
      remove_checkpoints(run);  // in case a job was killed before it got to that
      ++done;
    }
    if (done > 0)
      observer_.on_note(fmt::format("{} holds {} of the {} already", folder_, done, counted(wanted, "run")));
    if (done < wanted) out_->add_machine(describe_machine(board_.own(), device_).second);
  }

  // All the runs, or those of the seeds that have made the intervals narrow enough.
  int64_t wanted_runs() {
    if (!options_.until_interval) return runs();
    analysis::Comparison so_far = comparison_of(folder_, settings_, [&](const std::filesystem::path& run) {
      if (!val_losses_.contains(run) && RunRecord::has_ended_in(run))
        val_losses_[run] = RunRecord::read(run).val_loss;
      return val_losses_.contains(run) ? RunRecord{.val_loss = val_losses_[run]}
                                       : RunRecord{.has_ended = false};
    });
    return so_far.stop_where_narrow() ? static_cast<int64_t>(so_far.seeds() * arms_.size()) : runs();
  }

  void train() {
    const World& own = board_.own();
    for (int64_t number = 0; number < runs(); ++number) {
      const RunOptions run = options_of(number);
      if (own.communicator().host_max(own.is_first() && RunRecord::has_ended_in(run.out) ? 1 : 0) != 0)
        continue;
      if (number >= own.communicator().host_max(own.is_first() ? wanted_runs() : 0)) return;
      if (!board_.claim(number)) continue;
      if (out_) out_->require_in_place();
      observer_.on_run_start(name_of(settings_.precisions[arm_of(number)]),
                             static_cast<int64_t>(run.engine.seed), number + 1, runs());
      if (!train_one(run, arms_[arm_of(number)].make_task)) return;
    }
  }

  // Returns false if the observer stopped the run.
  bool train_one(const RunOptions& options, const TaskFactory& make_task) {
    const std::unique_ptr<TrainingTask> task = make_task(options);
    // The run lives outside the `try`, because an engine that an exception destroys aborts its communicators.
    Run run(board_.own(), *task, options, observer_, {.in_comparison = true});
    try {
      const RunSummary summary = run.run();
      if (summary.stopped) return false;
      observer_.on_run_end(summary);
    } catch (const Diverged& divergence) {
      observer_.on_run_diverged(divergence);
    }
    if (board_.own().is_first()) remove_checkpoints(options);
    return true;
  }

  // Nothing will resume a run that has ended, so only `keep_every` keeps its checkpoints.
  static void remove_checkpoints(const RunOptions& run) {
    const int64_t every = run.checkpoints.keep_every;
    for (const int64_t step : CheckpointDirectory::steps_in(run.out)) {
      if (every == 0 || step % every != 0) CheckpointDirectory::remove(run.out, step);
    }
    if (every == 0 && is_taken(run.out / "checkpoints")) remove_path(run.out / "checkpoints");
  }

  CompareResults conclude() const {
    out_->require_in_place();
    const analysis::Comparison comparison = write_report(folder_);
    write_file(folder_ / kResultsFile, comparison.json(2));
    CompareResults results{folder_, {}, comparison.text()};
    for (const std::string& note : comparison.notes()) results.table += note + "\n";
    for (const analysis::Contender& contender : comparison.contenders) {
      const auto [mean, interval] = comparison.gap(contender);
      PrecisionResult& result = results.precisions.emplace_back(
          PrecisionResult{contender.precision, {}, contender.mean_metrics(), mean, {}, contender.values});
      for (const RunRecord& run : contender.runs) result.val_losses.push_back(run.val_loss);
      if (interval) result.interval_percent = {interval->low, interval->high};
    }
    return results;
  }

  const World& world_;

  const CompareOptions& options_;
  CompareObserver& observer_;
  Device device_;
  JobBoard board_;
  ComparisonSettings settings_;
  std::vector<Arm> arms_;
  std::map<std::filesystem::path, double> val_losses_;  // of the runs that have ended
  std::filesystem::path folder_;
  std::optional<ComparisonFolder> out_;
};

}  // namespace

CompareResults compare(const World& world, const TaskFactory& make_task, const CompareOptions& options,
                       CompareObserver& observer) {
  return Study(world, make_task, options, observer).run();
}

CompareResults compare(const World& world, const TaskFactory& make_task, const CompareOptions& options) {
  CompareObserver silent;
  return compare(world, make_task, options, silent);
}

}  // namespace mantissa
