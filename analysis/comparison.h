#pragma once

#include <set>

#include "analysis/interval.h"
#include "analysis/run_record.h"

namespace mantissa::analysis {

// The runs of one precision under one set of varied settings, in the order of their seeds.
struct Contender {
  std::string precision;
  std::vector<RunRecord> runs;
  std::vector<std::string> recipe{};  // in words
  RunSettings values{};               // of the varied settings
  size_t cell = 0;                    // contenders in one cell share their baseline
  // For a baseline, optionally: its runs of half and of twice the steps.
  std::vector<RunRecord> shorter{}, longer{};

  // The precision, and any values, such as "mxfp8, lr=0.003".
  std::string name() const { return name_with(precision, values); }
  static std::string name_with(std::string precision, const RunSettings& values);

  // The mean of `figure` over the runs in which it is not NaN.
  double mean_of(double RunRecord::*figure) const;
  int64_t divergences() const;
  // The mean of each of the task's own metrics over the finished runs.
  std::map<std::string, double> mean_metrics() const;
};

// Ordered from best to worst, so that the maximum is the verdict to report to a script.
enum class Verdict : uint8_t { within, more_seeds_needed, outside };

std::string_view name_of(Verdict verdict);

// The first contender of each cell is its baseline. Each run is paired with the baseline's run of the same
// seed.
struct Comparison {
  std::vector<Contender> contenders;
  std::optional<double> within{};  // the largest gap that is acceptable, in percent

  int64_t first_seed = 1;
  std::optional<double> until_interval{};  // the half-width of the intervals at which seeds stop, in points
  double confidence = 0.95;                // by Student's t; it is higher where the seeds may stop early

  size_t seeds() const { return contenders[0].runs.size(); }
  const Contender& baseline_of(const Contender& contender) const;
  bool is_baseline(const Contender& contender) const { return &baseline_of(contender) == &contender; }
  // The indices of the contenders that are not baselines.
  std::vector<size_t> compared() const;

  // How far the contender's validation loss exceeds the baseline's, in percent. Seeds on which the baseline
  // diverged, or either is unfinished, are left out. If the contender diverged on any other seed, the gap is
  // NaN.
  Estimate gap(const Contender& contender) const;
  // Like `gap`, but for the mean training loss over the step indices [first, end).
  Estimate gap_over(const Contender& contender, size_t first, size_t end) const;
  // Like `gap`, but from the same precision in the first cell. NaN in that cell.
  Estimate gap_to_first_cell(const Contender& contender) const;
  // How many times the tokens the contender needs to match its baseline: the baseline's tokens over those
  // with which it reaches the contender's loss. It is interpolated between the baseline's three lengths, and
  // is NaN beyond them. The interval is the jackknife's, over whole seeds.
  Estimate token_multiplier(const Contender& contender) const;
  // If the learning rate is varied: each precision at the rate of its lowest mean loss, for each combination
  // of the other settings.
  std::optional<Comparison> at_best_rates() const;

  // Whether every gap's interval is within ± `until_interval`. One that a divergence has voided counts as
  // that.
  bool is_narrow() const;
  // Drops the seeds after the first count at which all runs have ended and the intervals are narrow. Seeds
  // count in their order, and never as they finish. Returns whether there is such a count.
  bool stop_where_narrow();
  void keep_seeds(size_t count);

  // Empty for a baseline, or if `within` is unset. A loss below the baseline's is within any bound.
  std::optional<Verdict> verdict(const Contender& contender) const;

  // The task's own metrics, from all runs that finished.
  std::set<std::string> metric_names() const;
  // The results as text cells. The first row holds the headings.
  std::vector<std::vector<std::string>> table() const;
  // `table`, and below it that of `at_best_rates`, as aligned text.
  std::string text() const;
  // Caveats to show with the table: which runs diverged, and whether there are too few seeds.
  std::vector<std::string> notes() const;
  std::string json(int indent) const;
  // The results for a spreadsheet, and as a LaTeX table that needs the booktabs package.
  std::string csv() const;
  std::string tex() const;
};

inline double gap_percent(double loss, double baseline) {
  return loss == baseline ? 0 : 100 * (loss / baseline - 1);
}

// The mean of the finite training losses over the step indices [first, end). NaN if the run ended earlier.
double mean_loss(const RunRecord& run, size_t first, size_t end);

}  // namespace mantissa::analysis
