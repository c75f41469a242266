#include "workflows/report.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <utility>

#include "analysis/plots.h"
#include "analysis/recipe_words.h"
#include "analysis/report.h"
#include "core/check.h"
#include "core/named_table.h"
#include "workflows/comparison_folder.h"
#include "workflows/precision_choice.h"
#include "workflows/run_folder.h"

namespace mantissa {
namespace {

using analysis::RunRecord;

// The first release's folders say what they hold only in their config.
analysis::Setup setup_of(const TrainConfig& config) {
  return {{"Model", config.has_init() ? config.init()
                                      : fmt::format("{}, {}, width {}", config.arch(),
                                                    counted(config.layers(), "layer"), config.width())},
          {"Data", fmt::format("{:.300}", fmt::to_string(fmt::join(config.data(), ", ")))},
          {"Training", fmt::format("{} of {}, at a rate of up to {}", counted(config.steps(), "step"),
                                   counted(config.batch(), "sequence"), config.lr())}};
}

analysis::Comparison read_run(const std::filesystem::path& folder, analysis::Setup& setup) {
  require(RunFolder::holds_a_run(folder),
          "{} is not the folder of a run or a comparison; name the `out` of one", folder);
  const RunRecord run = RunRecord::read(folder);
  setup = run.history.setup;
  if (!run.history.phases.empty()) return {{{run.history.precision, {run}, run.history.recipe}}};
  if (!is_taken(folder / kConfigFile)) return {{{"an unknown precision", {run}}}};
  const TrainConfig config = ConfigFile(folder / kConfigFile).config();
  const Precision precision = precision_named(config.precision(), config);
  setup = setup_of(config);
  return {{{precision.name, {run}, analysis::in_words(precision)}}};
}

}  // namespace

analysis::Comparison comparison_of(const std::filesystem::path& folder, const ComparisonSettings& settings,
                                   const std::function<RunRecord(const std::filesystem::path&)>& read) {
  analysis::Comparison comparison{{}, settings.within, settings.first_seed, settings.until_interval};
  if (settings.until_interval && std::cmp_greater(settings.seeds, analysis::kLeastValuesToStop))
    comparison.confidence = analysis::kConfidenceWhenStopping;
  std::vector<analysis::Contender>& all = comparison.contenders;
  for (const ComparisonSettings::Entry& entry : settings.precisions) {
    std::vector<RunRecord> runs(settings.seeds);
    for (int64_t seed = settings.first_seed; RunRecord & run : runs)
      run = read(ComparisonFolder::run_in(folder, entry, seed++));
    const auto baseline = std::ranges::find(all, entry.values, &analysis::Contender::values);
    if (entry.length == Length::usual) {
      const size_t next_cell = all.empty() ? 0 : all.back().cell + 1;
      all.push_back({entry.name, std::move(runs), entry.recipe, entry.values,
                     baseline != all.end() ? baseline->cell : next_cell});
    } else if (baseline != all.end()) {
      (entry.length == Length::half ? baseline->shorter : baseline->longer) = std::move(runs);
    }
  }
  return comparison;
}

analysis::Comparison read_comparison(const std::filesystem::path& folder, analysis::Setup& setup) {
  ComparisonSettings settings = ComparisonFolder::read(folder);
  setup = settings.setup;
  if (settings.precisions.empty()) {
    const TrainConfig config = ConfigFile(folder / kConfigFile).config();
    for (const Precision& precision : precisions_listed(config))
      settings.precisions.push_back({precision.name, {}, analysis::in_words(precision)});
    if (config.has_within()) settings.within = config.within();
    const analysis::Setup basics = setup_of(config);
    setup.insert(setup.begin(), basics.begin(), basics.end());
  }
  analysis::Comparison comparison = comparison_of(folder, settings, RunRecord::read);
  if (!settings.until_interval || comparison.stop_where_narrow()) return comparison;
  // The limit on the seeds may be far above those that have begun.
  size_t begun = 1;
  for (const analysis::Contender& contender : comparison.contenders) {
    for (size_t seed = 0; seed < contender.runs.size(); ++seed) {
      if (contender.runs[seed].has_ended || !contender.runs[seed].steps.empty())
        begun = std::max(begun, seed + 1);
    }
  }
  comparison.keep_seeds(begun);
  return comparison;
}

analysis::Comparison write_report(const std::filesystem::path& folder, const std::string& baseline) {
  analysis::Setup setup;
  const bool compares = ComparisonFolder::is_at(folder);
  analysis::Comparison comparison = compares ? read_comparison(folder, setup) : read_run(folder, setup);
  if (std::vector<analysis::Contender>& all = comparison.contenders; compares && !baseline.empty()) {
    const auto is_other = [&](const analysis::Contender& contender) {
      return lower_case(contender.precision) != lower_case(baseline);
    };
    std::vector<std::string> names;
    for (const analysis::Contender& contender : all) {
      if (contender.cell == 0) names.push_back(contender.precision);
    }
    require(!std::ranges::all_of(all, is_other), "`baseline` '{}' is not in {}, which compares {}", baseline,
            folder, fmt::to_string(fmt::join(names, ", ")));
    std::ranges::stable_sort(all, {}, [&](const analysis::Contender& contender) {
      return std::pair(contender.cell, is_other(contender));
    });
  }
  write_file(folder / analysis::kReportFile, analysis::report_page(comparison, setup));
  if (!compares) return comparison;
  if (!comparison.compared().empty()) write_file(folder / "gaps.svg", analysis::plot_gaps(comparison));
  write_file(folder / "results.csv", comparison.csv());
  write_file(folder / "results.tex", comparison.tex());
  return comparison;
}

}  // namespace mantissa
