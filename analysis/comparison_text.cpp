// A comparison's results as a table, as notes and as JSON.

#include <algorithm>

#include "analysis/comparison.h"
#include "core/check.h"
#include "core/json.h"
#include "core/text.h"

namespace mantissa::analysis {
namespace {

constexpr int kResultsVersion = 1;

std::string cell(double number, std::string_view format) {
  return std::isnan(number) ? "-" : fmt::format(fmt::runtime(format), number);
}

std::string cell(const Estimate& estimate, std::string_view format) {
  const auto& [mean, interval] = estimate;
  return interval ? fmt::format("{} ({} to {})", cell(mean, format), cell(interval->low, format),
                                cell(interval->high, format))
                  : cell(mean, format);
}

Json ends_of(const Estimate& estimate) {
  return estimate.interval ? Json{estimate.interval->low, estimate.interval->high} : Json();
}

bool has_lengths(const Comparison& comparison) { return !comparison.contenders[0].shorter.empty(); }

void note_runs(const Comparison& comparison, const Contender& contender, std::vector<std::string>& lines) {
  for (int64_t seed = comparison.first_seed; const RunRecord& run : contender.runs) {
    const std::string name = comparison.contenders.size() * comparison.seeds() == 1
                                 ? "The run"
                                 : fmt::format("{}, seed {},", contender.name(), seed++);
    if (!run.divergence.empty()) lines.push_back(fmt::format("{} diverged: {}", name, run.divergence));
    if (comparison.contenders.size() > 1 &&
        std::ranges::any_of(run.history.phases, [](const Phase& phase) { return phase.skipped_samples > 0; }))
      lines.push_back(fmt::format(
          "{} left out batches, so it is not paired with the other runs on the same data.", name));
    if (run.damaged_lines > 0)
      lines.push_back(fmt::format("{} has {} in {}, which the report leaves out.", name,
                                  counted(run.damaged_lines, "damaged line"), kMetricsFile));
    if (!run.has_ended)
      lines.push_back(
          fmt::format("{} is unfinished, after {}.", name, counted(std::ssize(run.steps), "step")));
  }
}

void note_seeds(const Comparison& comparison, std::vector<std::string>& lines) {
  const Contender& first = comparison.contenders[0];
  if (std::ranges::any_of(comparison.contenders, [&](const Contender& one) {
        return comparison.is_baseline(one) && one.divergences() > 0;
      }))
    lines.emplace_back("Seeds on which the baseline diverged are left out of the gaps.");
  if (std::ssize(first.runs) - first.divergences() == 1)
    lines.emplace_back(
        message("One seed gives no interval, so a gap cannot be told from noise; use `seeds` 3 or more."));
  const std::string seeds = counted(std::ssize(first.runs), "seed");
  if (comparison.until_interval) {
    lines.push_back(
        comparison.is_narrow()
            ? fmt::format("After {}, every interval is within ±{} points.", seeds, *comparison.until_interval)
            : message("After {}, some interval is still wider than ±{} points; a larger `seeds` goes on.",
                      seeds, *comparison.until_interval));
  }
  if (std::ranges::any_of(comparison.contenders, [&](const Contender& one) {
        return comparison.verdict(one) == Verdict::more_seeds_needed;
      })) {
    lines.push_back(
        message("Do not add seeds one by one until a verdict appears: about one such study in four gets a "
                "wrong interval. "
                "Choose the width that you need, and give it as `until_interval`."));
  }
}

void note_token_costs(const Comparison& comparison, std::vector<std::string>& lines) {
  for (const size_t index : comparison.compared()) {
    const Contender& contender = comparison.contenders[index];
    if (has_lengths(comparison) && !std::isnan(comparison.gap(contender).mean) &&
        std::isnan(comparison.token_multiplier(contender).mean))
      lines.push_back(
          fmt::format("{} has no cost in tokens, which needs its loss to lie between the baseline's at half "
                      "and at twice the steps, with those in falling order.",
                      contender.name()));
  }
}

// Says where the best rate is the lowest or the highest that was tried.
void note_edges(const Comparison& all, const Comparison& best, std::vector<std::string>& lines) {
  const auto rate_of = [](const Contender& contender) {
    return std::strtod(
        std::ranges::find(contender.values, "lr", &RunSettings::value_type::first)->second.c_str(), nullptr);
  };
  const auto [lowest, highest] = std::ranges::minmax_element(all.contenders, {}, rate_of);
  for (const Contender& contender : best.contenders) {
    if (rate_of(contender) == rate_of(*lowest) || rate_of(contender) == rate_of(*highest))
      lines.push_back(
          fmt::format("{} is at the edge of the rates, so a better one may lie beyond.", contender.name()));
  }
}

Json results_of(const Comparison& comparison) {
  Json results = Json::array();
  for (const Contender& contender : comparison.contenders) {
    const Estimate gap = comparison.gap(contender);
    const std::optional<Verdict> judged = comparison.verdict(contender);
    Json result{{"precision", contender.precision},
                {"val_losses", Json::array()},
                {"diverged", Json::array()},
                {"gap_percent", gap.mean},
                {"interval_percent", ends_of(gap)},
                {"verdict", judged ? Json(name_of(*judged)) : Json()},
                {"median_step_ms", contender.mean_of(&RunRecord::median_step_ms)},
                {"tokens_per_s", contender.mean_of(&RunRecord::tokens_per_s)},
                {"peak_bytes_per_rank", contender.mean_of(&RunRecord::peak_bytes)}};
    for (int64_t seed = comparison.first_seed; const RunRecord& run : contender.runs) {
      result["val_losses"].push_back(run.val_loss);
      if (!run.divergence.empty()) result["diverged"].push_back({{"seed", seed}, {"reason", run.divergence}});
      ++seed;
    }
    if (const auto metrics = contender.mean_metrics(); !metrics.empty()) result["metrics"] = metrics;
    for (const auto& [name, value] : contender.values) {
      const Json parsed = Json::parse(value, nullptr, false);
      result["settings"][name] = parsed.is_number() || parsed.is_boolean() ? parsed : Json(value);
    }
    if (!contender.values.empty()) {
      const Estimate across = comparison.gap_to_first_cell(contender);
      result.update({{"gap_to_first_settings_percent", across.mean},
                     {"interval_to_first_settings_percent", ends_of(across)}});
    }
    if (has_lengths(comparison)) {
      const Estimate tokens = comparison.token_multiplier(contender);
      result.update({{"token_multiplier", tokens.mean}, {"token_multiplier_interval", ends_of(tokens)}});
    }
    results.push_back(result);
  }
  return results;
}

}  // namespace

std::vector<std::vector<std::string>> Comparison::table() const {
  std::vector<std::vector<std::string>> rows{{"precision", "val loss", "gap", "95% interval", "ms/step"}};
  const bool has_cells = contenders.back().cell > 0;
  if (has_cells) rows[0].emplace_back("gap to the first settings");
  if (has_lengths(*this)) rows[0].emplace_back("tokens needed");
  const std::set<std::string> metrics = metric_names();
  for (const std::string& metric : metrics) rows[0].push_back(metric);
  if (within) rows[0].push_back(fmt::format("within {}%?", *within));
  for (const Contender& contender : contenders) {
    const auto [mean, interval] = gap(contender);
    const int64_t diverged = contender.divergences();
    rows.push_back({contender.name(),
                    diverged > 0 ? fmt::format("{} of {} diverged", diverged, seeds())
                                 : cell(contender.mean_of(&RunRecord::val_loss), "{:.4f}"),
                    is_baseline(contender) ? "baseline" : cell(mean, "{:+.2f}%"),
                    is_baseline(contender) || !interval
                        ? "-"
                        : fmt::format("{:+.2f}% to {:+.2f}%", interval->low, interval->high),
                    cell(contender.mean_of(&RunRecord::median_step_ms), "{:.1f}")});
    if (has_cells) rows.back().push_back(cell(gap_to_first_cell(contender), "{:+.2f}%"));
    if (has_lengths(*this)) rows.back().push_back(cell(token_multiplier(contender), "{:.2f}x"));
    const std::map<std::string, double> own = contender.mean_metrics();
    for (const std::string& metric : metrics)
      rows.back().push_back(cell(own.contains(metric) ? own.at(metric) : NAN, "{:.4g}"));
    const std::optional<Verdict> judged = verdict(contender);
    if (within) rows.back().emplace_back(judged ? name_of(*judged) : "-");
  }
  return rows;
}

std::string Comparison::text() const {
  const std::optional<Comparison> best = at_best_rates();
  return aligned(table()) + (best ? "\nEach at its own best rate:\n" + aligned(best->table()) : "");
}

std::vector<std::string> Comparison::notes() const {
  std::vector<std::string> lines;
  for (const Contender& contender : contenders) note_runs(*this, contender, lines);
  if (contenders.size() == 1) return lines;
  note_seeds(*this, lines);
  note_token_costs(*this, lines);
  if (const std::optional<Comparison> best = at_best_rates()) note_edges(*this, *best, lines);
  return lines;
}

std::string Comparison::json(int indent) const {
  Json json{{"version", kResultsVersion},
            {"baseline", contenders[0].precision},
            {"seeds", seeds()},
            {"first_seed", first_seed},
            {"within_percent", within ? Json(*within) : Json()},
            {"results", results_of(*this)}};
  if (until_interval)
    json.update({{"until_interval_points", *until_interval}, {"interval_reached", is_narrow()}});
  if (const std::optional<Comparison> best = at_best_rates()) json["at_best_lr"] = results_of(*best);
  return to_text(json, indent) + "\n";
}

}  // namespace mantissa::analysis
