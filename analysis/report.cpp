#include "analysis/report.h"

#include <fmt/ranges.h>

#include <algorithm>

#include "analysis/chart.h"
#include "analysis/plots.h"
#include "core/text.h"

namespace mantissa::analysis {
namespace {

constexpr const char* kHead = R"(<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<style>
body { font: 15px/1.45 Georgia, serif; color: #111; background: #fff; max-width: 760px; margin: 2em auto; padding: 0 1em;
       overflow-wrap: break-word; print-color-adjust: exact }
h1 { font-size: 1.5em } h2 { font-size: 1.15em; margin-top: 1.8em; break-after: avoid }
figure { margin: 1em 0; break-inside: avoid; overflow-x: auto } figcaption, .note { font-size: 0.88em }
svg { max-width: 100%; height: auto }
table { border-collapse: collapse; font: 13px sans-serif; font-variant-numeric: tabular-nums; width: 100%;
        border-block: 1.5px solid }
thead { border-bottom: 1px solid } th, td { padding: 3px 8px; text-align: right } th:first-child { text-align: left }
tbody th { font-weight: normal }
dl { display: grid; grid-template-columns: auto minmax(0, 1fr); gap: 0 1em } dt { font-style: italic } dd { margin: 0 }
.legend, .panels { font: 12px sans-serif; display: flex; flex-wrap: wrap } .legend { gap: 0 1.2em; margin: 0.4em 0 }
.panels div { text-align: center; max-width: min-content; overflow-wrap: anywhere } .panels svg { max-width: none }
.event { border-left: 3px solid; padding-left: 0.7em; margin: 0.5em 0 } summary { cursor: pointer }
.map { font-size: 11px } .map td, .map thead th { padding: 1px 2px; text-align: center; min-width: 24px }
.map tbody th { padding: 1px 4px 1px 0 }
.map td:nth-child(6n + 2) { border-left: 8px solid #fff }
</style>
)";

// `<bdi>` stops a name in a right-to-left script from reordering the text around it.
std::string name_in_text(const std::string& name) { return "<bdi>" + escaped(name) + "</bdi>"; }

std::string html_of(const Table& rows) {
  std::string html = "<table><thead>";
  for (const auto& row : rows) {
    const bool heads = &row == rows.data();
    html += "<tr>";
    for (const std::string& cell : row)
      html += (heads || &cell == row.data() ? "<th>" : "<td>") + name_in_text(cell);
    html += heads ? "</thead>\n" : "\n";
  }
  return html + "</table>\n";
}

std::string legend_of(const Comparison& comparison, const std::map<std::string, Pen>& marks = {}) {
  std::string html = "<div class=legend>";
  for (size_t index = 0; const Contender& contender : comparison.contenders)
    html += fmt::format("<span>{} {}</span>", Pen::number(index++).sample(), name_in_text(contender.name()));
  for (const auto& [name, pen] : marks) html += fmt::format("<span>{} {}</span>", pen.sample(), name);
  return html + "</div>\n";
}

Table cost_table(const Comparison& comparison) {
  Table rows{
      {"precision", "ms/step", "tokens/s", "speed over baseline", "peak memory per rank", "skipped steps"}};

  for (const Contender& contender : comparison.contenders) {
    int64_t skipped = 0;
    for (const RunRecord& run : contender.runs)
      skipped += std::ranges::count(run.steps, true, &RunRecord::Step::skipped);
    const double baseline_ms = comparison.baseline_of(contender).mean_of(&RunRecord::median_step_ms);
    const double ms = contender.mean_of(&RunRecord::median_step_ms);
    if (std::isnan(ms)) {
      rows.push_back({contender.name(), "-", "-", "-", "-", with_commas(skipped)});
      continue;
    }
    rows.push_back({contender.name(), fmt::format("{:.1f}", ms),
                    with_commas(std::llround(contender.mean_of(&RunRecord::tokens_per_s))),
                    std::isnan(baseline_ms) ? "-" : fmt::format("{:.2f}×", baseline_ms / ms),
                    describe_bytes(contender.mean_of(&RunRecord::peak_bytes)), with_commas(skipped)});
  }
  if (comparison.contenders.size() == 1) {
    for (auto& row : rows) row.erase(row.begin() + 3);  // a lone run has no baseline
  }
  return rows;
}

class Page {
 public:
  explicit Page(const Comparison& comparison)
      : comparison_(comparison), compares_(comparison.contenders.size() > 1) {}

  std::string write(const Setup& setup) {
    introduce(setup);
    results();
    events();
    curves(true);
    layers();
    costs();
    rounding();
    recipes();
    return html_ + "</html>\n";
  }

  std::string write_losses(const Setup& setup) {
    introduce(setup);
    results();
    if (!comparison_.contenders[0].runs[0].steps.empty()) curves(false);
    return html_ + "</html>\n";
  }

 private:
  void introduce(const Setup& setup) {
    const std::string title =
        (compares_ ? "Convergence beside " : "A run in ") + escaped(comparison_.contenders[0].precision);
    html_ = fmt::format("{}<title>{}</title>\n<h1>{}</h1>\n<dl>", kHead, title, title);
    for (const auto& [label, text] : setup)
      html_ += fmt::format("<dt>{}<dd>{}\n", escaped(label), escaped(text));
    html_ += "</dl>\n";
  }

  void heading(std::string_view text) { html_ += fmt::format("<h2>{}</h2>\n", text); }
  void note(const std::string& html) { html_ += "<p class=note>" + html + "</p>\n"; }

  void figure(const std::string& content, const std::string& caption) {
    const bool is_table = content.starts_with("<table");
    html_ += fmt::format("<figure>{}<figcaption><b>{} {}.</b> {}</figcaption></figure>\n", content,
                         is_table ? "Table" : "Figure", ++(is_table ? tables_ : figures_), caption);
  }

  void results() {
    heading("Validation loss");
    if (!compares_) {
      const double loss = comparison_.contenders[0].mean_of(&RunRecord::val_loss);
      // A program's own task has no config, and its loss need not be a cross-entropy.
      const std::vector<Phase>& phases = comparison_.contenders[0].runs[0].history.phases;
      const bool is_text = phases.empty() || !phases[0].config.empty();
      if (!std::isnan(loss))
        html_ += fmt::format("<p>{:.4f} at the end{}.</p>\n", loss,
                             is_text ? fmt::format(", a perplexity of {:.2f}", std::exp(loss)) : "");
      for (const auto& [metric, value] : comparison_.contenders[0].mean_metrics())
        note(fmt::format("{}: {:.4g}", name_in_text(metric), value));
    } else {
      figure(html_of(comparison_.table()),
             fmt::format("Means over {}. Runs with one seed share their starting weights and batches. A gap "
                         "is the mean of the paired "
                         "differences, in percent of the baseline's loss, with Student's interval.",
                         counted(std::ssize(comparison_.contenders[0].runs), "seed")));
      if (const std::optional<Comparison> best = comparison_.at_best_rates())
        figure(html_of(best->table()),
               "The same, with each precision at the rate of its own lowest mean loss.");
    }
    if (!comparison_.compared().empty()) {
      figure(plot_gaps(comparison_),
             std::string("The gaps and their 95% intervals. Grey dots are single seeds") +
                 (comparison_.within ? ", and the dashed line is the bound." : "."));
    }
    for (const std::string& line : comparison_.notes()) note(escaped(line));
  }

  void events() {
    std::string list;
    for (const Contender& contender : comparison_.contenders) {
      for (int64_t seed = comparison_.first_seed; const RunRecord& run : contender.runs) {
        const std::string prefix = compares_ || contender.runs.size() > 1
                                       ? fmt::format("{}, seed {}: ", name_in_text(contender.name()), seed)
                                       : "";
        std::multimap<double, std::string> by_step;
        for (const Spike& spike : run.history.spikes) {
          // Only the first verdict is unfolded, so that many spikes do not push the curves out of sight.
          by_step.emplace(
              spike.step,
              fmt::format("<details class=\"note event\" style=\"border-color:{}\"{}><summary>{}{} "
                          "{}{}.</summary>{}</details>\n",
                          kSpikeMark.colour, list.empty() && by_step.empty() ? " open" : "", prefix,
                          spike.rolled_back ? "Rolled back from" : "At", escaped(spike.describe()),
                          spike.cause.empty() ? "" : "; cause: <b>" + escaped(spike.cause) + "</b>",
                          escaped(spike.verdict)));
          if (!spike.rolled_back) marks_["spike"] = kSpikeMark;
        }
        for (const Phase& phase : run.history.phases) {
          if (phase.changes.empty()) continue;
          by_step.emplace(
              static_cast<double>(phase.after_step) + 0.5,
              fmt::format("<p class=\"note event\" style=\"border-color:{}\">{}After step {}: {}.</p>\n",
                          kChangeMark.colour, prefix, phase.after_step,
                          escaped(fmt::to_string(fmt::join(phase.changes, "; ")))));
          marks_["change"] = kChangeMark;
        }
        for (const auto& [step, paragraph] : by_step) list += paragraph;
        ++seed;
      }
    }
    if (list.empty()) return;
    heading("Spikes and changes");
    html_ += list;
  }

  void layers() {
    const auto is_monitored = [](const Contender& contender) { return !contender.runs[0].layers.empty(); };
    if (std::ranges::none_of(comparison_.contenders, is_monitored)) return;
    heading("By layer");
    for (const Contender& contender : comparison_.contenders) {
      if (!is_monitored(contender)) continue;
      std::string panels = "<div class=panels>";
      for (const auto& [member, label] :
           {std::pair(&LayerSample::grad_norm, "gradient norm"),
            std::pair(&LayerSample::update_ratio, "update over weight norm"),
            std::pair(&LayerSample::activation_max, "largest activation"),
            std::pair(&LayerSample::attention_logit_max, "largest attention logit")}) {
        if (const std::string plot = plot_layers(contender.runs[0], member, label); !plot.empty())
          panels += "<div>" + plot + "</div>";
      }
      figure(panels + "</div>",
             "What the monitor saw in " + name_in_text(contender.name()) +
                 (comparison_.seeds() > 1 ? fmt::format(", seed {}", comparison_.first_seed) : "") +
                 ". Each line is a layer, and the three that reach highest are named.");
    }
  }

  void recipes() {
    std::string list;
    for (const Contender& contender : comparison_.contenders) {
      if (!contender.recipe.empty() && contender.cell == 0)
        list += fmt::format("<p class=note><b>{}.</b> {}</p>\n", name_in_text(contender.precision),
                            escaped(fmt::to_string(fmt::join(contender.recipe, " "))));
    }
    if (list.empty()) return;
    heading(compares_ ? "The precisions" : "The precision");
    html_ += list;
    note(
        "A format such as e4m3 has 4 exponent bits and 3 mantissa bits. “Per 32” means that 32 values share "
        "one scale.");
  }

  void curves(bool with_norms) {
    heading("Over time");
    figure(plot_losses(comparison_) + legend_of(comparison_, marks_),
           "Training loss, averaged over the seeds and over windows of steps. Dots are each run's validation "
           "losses. The axis leaves out the steep start and any far excursion.");
    if (with_norms) {
      figure(plot_gradient_norms(comparison_) + legend_of(comparison_, marks_),
             "The largest gradient norm in each window of steps, before clipping.");
    }
    if (!compares_) return;
    std::string panels = "<div class=panels>";
    const std::vector<size_t> compared = comparison_.compared();
    if (compared.empty()) return;
    for (size_t index = 0; const std::string& plot : plot_gaps_over_time(comparison_))
      panels += "<div>" + name_in_text(comparison_.contenders[compared[index++]].name()) + plot + "</div>";
    figure(panels + "</div>",
           std::string("The gap in training loss, on the same batches") +
               (comparison_.seeds() > 1 ? ", with the 95% interval of each window." : "."));
  }

  void costs() {
    heading("Speed and memory");
    figure(html_of(cost_table(comparison_)),
           "Means of each run's median step and peak; skips are totals. A format that the machine has to "
           "decode shows no gain in speed.");
    heading("Loss scale and skipped steps");
    const std::string plot = plot_loss_scales(comparison_);
    if (plot.empty()) return note("No run scaled its loss or skipped a step.");
    figure(plot + legend_of(comparison_), "Each run that scaled its loss or skipped a step. Dots are skips.");
  }

  void rounding() {
    heading("Rounding by layer and operand");
    note(
        "X is a layer's input, W its weight and G its output's gradient, in the forward GEMM and the two of "
        "backward. Underflow is the share of values "
        "that became zero, and clipping the share beyond their scale's range, both after any rotation. "
        "Figures are means over the seeds and over all steps that were sampled, monitored or examined. "
        "Darker is worse. An operand that arrives in its format has "
        "no ratio (–), and in FP16 its zeros count as underflow.");
    std::string traceless;
    for (const Contender& contender : comparison_.contenders) {
      if (const std::string map = rounding_map(contender); !map.empty()) {
        figure(map, "Rounding in " + name_in_text(contender.name()) + ".");
      } else {
        traceless += (traceless.empty() ? "" : ", ") + name_in_text(contender.name());
      }
    }
    if (!traceless.empty())
      note("There is nothing to show for " + traceless +
           ". Either the operands reach their GEMMs already rounded, as in fp32 and bf16, or rounding was "
           "not sampled. It is sampled with a report or the monitor turned on, and at a spike.");
  }

  const Comparison& comparison_;
  bool compares_;
  std::map<std::string, Pen> marks_;  // the kinds of event that the plots mark
  std::string html_;
  int tables_ = 0, figures_ = 0;
};

}  // namespace

std::string report_page(const Comparison& comparison, const Setup& setup) {
  return Page(comparison).write(setup);
}

std::string losses_page(const Comparison& comparison, const Setup& setup) {
  return Page(comparison).write_losses(setup);
}

}  // namespace mantissa::analysis
