#include "analysis/comparison.h"

#include <algorithm>

#include "core/check.h"
#include "core/function_ref.h"

namespace mantissa::analysis {
namespace {

Estimate paired_gap(const Contender& baseline, const Contender& contender,
                    FunctionRef<double(const RunRecord&)> loss_of, double confidence) {
  std::vector<double> gaps;
  for (size_t seed = 0; seed < baseline.runs.size(); ++seed) {
    const double base = loss_of(baseline.runs[seed]);
    const double own = loss_of(contender.runs[seed]);
    if (std::isnan(base) || (std::isnan(own) && !contender.runs[seed].has_ended)) continue;
    gaps.push_back(gap_percent(own, base));
    if (!std::isfinite(gaps.back())) return {};
  }
  return estimate_mean(gaps, confidence);
}

constexpr auto kValLoss = [](const RunRecord& run) { return run.val_loss; };

// One seed's losses, or their means: the contender's, and the baseline's at half, once and twice the steps.
using Losses = std::array<double, 4>;

// The loss is taken to be linear in the logarithm of the tokens, between each two lengths.
double doublings_of_tokens(const Losses& losses) {
  const auto [own, half, once, twice] = losses;
  if (!(half > once && once > twice)) return NAN;
  return (own - once) / (own > once ? half - once : once - twice);
}

}  // namespace

std::string Contender::name_with(std::string precision, const RunSettings& values) {
  for (const auto& [setting, value] : values) precision += fmt::format(", {}={}", setting, value);
  return precision;
}

double Contender::mean_of(double RunRecord::*figure) const {
  std::vector<double> values;
  for (const RunRecord& run : runs) {
    if (!std::isnan(run.*figure)) values.push_back(run.*figure);
  }
  return estimate_mean(values).mean;
}

int64_t Contender::divergences() const {
  return std::ranges::count_if(runs, [](const RunRecord& run) { return !run.divergence.empty(); });
}

std::map<std::string, double> Contender::mean_metrics() const {
  std::map<std::string, std::vector<double>> values;
  for (const RunRecord& run : runs) {
    for (const auto& [metric, value] : run.metrics) values[metric].push_back(value);
  }
  std::map<std::string, double> means;
  for (const auto& [metric, all] : values) means[metric] = estimate_mean(all).mean;
  return means;
}

std::string_view name_of(Verdict verdict) {
  return std::array{"within", "more seeds needed", "outside"}[static_cast<size_t>(verdict)];
}

double mean_loss(const RunRecord& run, size_t first, size_t end) {
  if (end > run.steps.size()) return NAN;
  double total = 0;
  double count = 0;
  for (const RunRecord::Step& step : std::span(run.steps).subspan(first, end - first)) {
    if (!std::isfinite(step.loss)) continue;
    total += step.loss;
    ++count;
  }
  return count > 0 ? total / count : NAN;
}

const Contender& Comparison::baseline_of(const Contender& contender) const {
  return *std::ranges::find(contenders, contender.cell, &Contender::cell);
}

std::vector<size_t> Comparison::compared() const {
  std::vector<size_t> indices;
  for (size_t index = 0; index < contenders.size(); ++index) {
    if (!is_baseline(contenders[index])) indices.push_back(index);
  }
  return indices;
}

Estimate Comparison::gap(const Contender& contender) const {
  return paired_gap(baseline_of(contender), contender, kValLoss, confidence);
}

Estimate Comparison::gap_over(const Contender& contender, size_t first, size_t end) const {
  return paired_gap(
      baseline_of(contender), contender, [&](const RunRecord& run) { return mean_loss(run, first, end); },
      confidence);
}

std::optional<Verdict> Comparison::verdict(const Contender& contender) const {
  if (!within || is_baseline(contender)) return {};
  for (size_t seed = 0; seed < seeds(); ++seed) {
    if (!contender.runs[seed].divergence.empty() && !std::isnan(baseline_of(contender).runs[seed].val_loss))
      return Verdict::outside;
  }
  const std::optional<Interval> interval = gap(contender).interval;
  if (interval && interval->high <= *within) return Verdict::within;
  return interval && interval->low > *within ? Verdict::outside : Verdict::more_seeds_needed;
}

std::set<std::string> Comparison::metric_names() const {
  std::set<std::string> names;
  for (const Contender& contender : contenders) {
    for (const auto& [name, mean] : contender.mean_metrics()) names.insert(name);
  }
  return names;
}

Estimate Comparison::gap_to_first_cell(const Contender& contender) const {
  const Contender& first = *std::ranges::find(contenders, contender.precision, &Contender::precision);
  return &first == &contender ? Estimate() : paired_gap(first, contender, kValLoss, confidence);
}

Estimate Comparison::token_multiplier(const Contender& contender) const {
  const Contender& baseline = baseline_of(contender);
  if (baseline.shorter.empty() || baseline.longer.empty() || is_baseline(contender) ||
      std::isnan(gap(contender).mean))
    return {};
  std::vector<Losses> by_seed;
  Losses sums{};
  for (size_t seed = 0; seed < seeds(); ++seed) {
    const Losses losses{contender.runs[seed].val_loss, baseline.shorter[seed].val_loss,
                        baseline.runs[seed].val_loss, baseline.longer[seed].val_loss};
    if (std::ranges::any_of(losses, [](double loss) { return std::isnan(loss); })) continue;
    by_seed.push_back(losses);
    std::ranges::transform(sums, losses, sums.begin(), std::plus());
  }
  // Sums serve as well as means, since only ratios of differences count.
  const double doublings = doublings_of_tokens(sums), count = static_cast<double>(by_seed.size());
  if (!(std::abs(doublings) <= 1)) return {};
  std::vector<double> pseudovalues;
  for (Losses others : by_seed) {
    std::ranges::transform(sums, others, others.begin(), std::minus());
    pseudovalues.push_back(count * doublings - (count - 1) * doublings_of_tokens(others));
  }
  const auto [mean, interval] = estimate_mean(pseudovalues, confidence);
  const double margin = interval ? interval->high - mean : NAN;
  if (!(std::abs(doublings) + margin <= 1)) return {std::exp2(doublings)};
  return {std::exp2(doublings), Interval{std::exp2(doublings - margin), std::exp2(doublings + margin)}};
}

std::optional<Comparison> Comparison::at_best_rates() const {
  const auto is_rate = [](const auto& setting) { return setting.first == "lr"; };
  if (std::ranges::none_of(contenders[0].values, is_rate)) return {};
  const auto loss_of = [](const Contender& contender) {
    const double loss = contender.mean_of(&RunRecord::val_loss);
    return contender.divergences() > 0 || std::isnan(loss) ? INFINITY : loss;
  };
  Comparison best{{}, within, first_seed, {}, confidence};
  std::vector<RunSettings> cells;
  for (const Contender& contender : contenders) {
    RunSettings others = contender.values;
    std::erase_if(others, is_rate);
    const auto cell = static_cast<size_t>(std::ranges::find(cells, others) - cells.begin());
    if (cell == cells.size()) cells.push_back(others);
    const auto known = std::ranges::find_if(best.contenders, [&](const Contender& other) {
      return other.cell == cell && other.precision == contender.precision;
    });
    if (known != best.contenders.end() && loss_of(*known) <= loss_of(contender)) continue;
    (known != best.contenders.end() ? * known = contender : best.contenders.emplace_back(contender)).cell =
        cell;
  }
  return best;
}

bool Comparison::is_narrow() const {
  const auto is_wide = [&](const Contender& contender) {
    // With a single precision, the gaps between the cells are what the comparison is for.
    const auto [mean, interval] = compared().empty() ? gap_to_first_cell(contender) : gap(contender);
    return !std::isnan(mean) && (!interval || interval->high - mean > until_interval.value_or(0));
  };
  return std::ranges::none_of(contenders, is_wide);
}

void Comparison::keep_seeds(size_t count) {
  for (Contender& contender : contenders) {
    for (std::vector<RunRecord>* runs : {&contender.runs, &contender.shorter, &contender.longer})
      runs->resize(std::min(runs->size(), count));
  }
}

bool Comparison::stop_where_narrow() {
  // The rule reads only each run's outcome, so it grows a copy without the logs.
  Comparison so_far{{}, within, first_seed, until_interval, confidence};
  for (const Contender& contender : contenders)
    so_far.contenders.push_back({.precision = contender.precision, .cell = contender.cell});
  for (size_t seed = 0; until_interval && seed < seeds(); ++seed) {
    for (size_t index = 0; index < contenders.size(); ++index) {
      const RunRecord& run = contenders[index].runs[seed];
      if (!run.has_ended) return false;
      so_far.contenders[index].runs.emplace_back().val_loss = run.val_loss;
    }
    if (seed + 1 < kLeastValuesToStop || !so_far.is_narrow()) continue;
    keep_seeds(seed + 1);
    return true;
  }
  return false;
}

}  // namespace mantissa::analysis
