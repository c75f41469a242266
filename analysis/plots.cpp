#include "analysis/plots.h"

#include <fmt/format.h>
#include <algorithm>
#include <map>
#include "analysis/chart.h"

namespace mantissa::analysis {
namespace {

constexpr int kWidth = 760;
constexpr Pen kZero{"#444", "none", 1};
constexpr Pen kBound{"#d55e00", "4 3", 1};

size_t longest_run(const Comparison& comparison) {
  size_t steps = 0;
  for (const Contender& contender : comparison.contenders) {
    for (const RunRecord& run : contender.runs) steps = std::max(steps, run.steps.size());
  }
  return steps;
}

Axis step_axis(size_t steps) { return {"step", 0, static_cast<double>(std::max<size_t>(steps, 1))}; }

struct Window {
  size_t first, end;

  double middle() const { return static_cast<double>(first + end + 1) / 2; }
};

std::vector<Window> windows_of(size_t steps, size_t most) {
  const size_t count = std::min(steps, most);
  std::vector<Window> windows(count);
  for (size_t index = 0; index < count; ++index)
    windows[index] = {steps * index / count, steps * (index + 1) / count};
  return windows;
}

// Adds the values that an axis must span. The curve's steep start is left out, as it would flatten the rest.
void add_settled(const std::vector<Point>& curve, std::vector<double>& values) {
  for (size_t index = curve.size() / 20; index < curve.size(); ++index) values.push_back(curve[index].y);
}

void mark_events(const RunRecord& run, Chart& chart) {
  for (const Spike& spike : run.history.spikes) {
    if (!spike.rolled_back) chart.rule_at_x(static_cast<double>(spike.step), kSpikeMark);
  }
  for (const Phase& phase : run.history.phases) {
    if (!phase.changes.empty()) chart.rule_at_x(static_cast<double>(phase.after_step), kChangeMark);
  }
}

void mark_events(const Comparison& comparison, Chart& chart) {
  for (const Contender& contender : comparison.contenders) {
    for (const RunRecord& run : contender.runs) mark_events(run, chart);
  }
}

struct Mean {
  double total = 0, count = 0;

  double value() const { return count > 0 ? total / count : NAN; }
};

struct Measure {
  const char* heading;
  double RoundingSample::*figure;
  bool is_share;
  int hue;
};

constexpr std::array<Measure, 3> kMeasures{{{"signal-to-noise, dB", &RoundingSample::sqnr_db, false, 210},
                                            {"underflow, %", &RoundingSample::underflow, true, 35},
                                            {"clipping, %", &RoundingSample::clipping, true, 330}}};
constexpr double kVisibleShare = 5e-4;

using Row = std::array<std::array<Mean, kOperandNames.size()>, kMeasures.size()>;

// The shades are fixed, so that the maps of different precisions can be compared.
std::string cell(const Measure& measure, double value) {
  if (std::isnan(value)) return "<td>–";
  if (measure.is_share && value < kVisibleShare) return value == 0 ? "<td>0" : "<td>0.0";
  const double harm = std::clamp(measure.is_share ? std::sqrt(value / 0.3) : (40 - value) / 28, 0.0, 1.0);
  const double shown = measure.is_share ? 100 * value : value;
  return fmt::format(R"html(<td style="background:hsl({} 75% {:.0f}%)">{:.{}f})html", measure.hue,
                     98 - 40 * harm, shown, measure.is_share && shown < 9.95 ? 1 : 0);
}

std::string headings() {
  std::array<std::string, 3> rows{"<tr><th>", "<tr><th>", "<tr><th>"};
  for (const Measure& measure : kMeasures) {
    rows[0] += fmt::format("<th colspan=6>{}", measure.heading);
    rows[1] += "<th colspan=2>XWᵀ<th colspan=2>GW<th colspan=2>GᵀX";
    rows[2] += "<th>X<th>W<th>G<th>W<th>G<th>X";
  }
  return "<thead>" + rows[0] + rows[1] + rows[2] + "</thead>\n";
}

}  // namespace

std::string plot_gradient_norms(const Comparison& comparison) {
  const size_t steps = longest_run(comparison);
  std::vector<std::vector<Point>> curves;
  std::vector<double> extent;
  for (const Contender& contender : comparison.contenders) {
    std::vector<Point>& curve = curves.emplace_back();
    for (const Window& window : windows_of(steps, 400)) {
      double largest = NAN;
      for (const RunRecord& run : contender.runs) {
        for (size_t step = window.first; step < std::min(window.end, run.steps.size()); ++step)
          largest = std::fmax(largest, run.steps[step].grad_norm);
      }
      curve.push_back({window.middle(), std::log10(largest)});
      extent.push_back(curve.back().y);
    }
  }
  Chart chart(kWidth, 220, step_axis(steps), Axis::logarithmic("gradient norm", extent));
  mark_events(comparison, chart);
  for (size_t index = 0; index < curves.size(); ++index)
    chart.line(curves[index], {Pen::number(index).colour, Pen::number(index).dashes, 1});
  return chart.svg("Gradient norms");
}

std::string plot_layers(const RunRecord& run, double LayerSample::*figure, const std::string& label) {
  constexpr size_t kNamed = 3, kMostPoints = 120;
  struct Curve {
    std::string name;
    std::vector<Point> points{};
    double top = -INFINITY;
  };
  std::vector<Curve> curves;
  std::vector<double> extent;
  for (const auto& [name, samples] : run.layers) {
    Curve curve{name};
    for (const Window& window : windows_of(samples.size(), kMostPoints)) {
      const LayerSample& largest =
          *std::ranges::max_element(samples.begin() + static_cast<int64_t>(window.first),
                                    samples.begin() + static_cast<int64_t>(window.end), {}, figure);
      if (!(largest.*figure > 0)) continue;
      curve.points.push_back({largest.step, std::log10(largest.*figure)});
      curve.top = std::max(curve.top, curve.points.back().y);
      extent.push_back(curve.points.back().y);
    }
    if (!curve.points.empty()) curves.push_back(curve);
  }
  if (curves.empty()) return {};
  std::ranges::stable_sort(curves, std::greater{}, &Curve::top);
  Chart chart(kWidth / 2, 210, step_axis(run.steps.size()), Axis::logarithmic(label, extent));
  mark_events(run, chart);
  std::string legend;
  for (size_t index = curves.size(); index-- > 0;) {
    const Pen pen = index < kNamed ? Pen::number(index + 1) : Pen{"#bbb", "none", 0.7};
    curves[index].points.size() > 1 ? chart.line(curves[index].points, pen)
                                    : chart.dots(curves[index].points, pen, 2);
    if (index < kNamed)
      legend.insert(0, "<br>" + pen.sample() + " <bdi>" + escaped(curves[index].name) + "</bdi>");
  }
  return chart.svg("Each layer's " + label) + legend;
}

std::string plot_gaps(const Comparison& comparison) {
  const std::vector<size_t> rows = comparison.compared();
  Axis names{"", -0.6, static_cast<double>(rows.size()) - 0.4};
  std::vector<double> extent{0, comparison.within.value_or(0)};
  std::vector<Point> seeds;
  std::vector<Point> means;
  std::vector<std::vector<Point>> intervals;
  for (auto index = rows.rbegin(); index != rows.rend(); ++index) {
    const Contender& row = comparison.contenders[*index];
    const Contender& baseline = comparison.baseline_of(row);
    const auto height = static_cast<double>(names.names.size());
    const auto [mean, interval] = comparison.gap(row);
    names.names.push_back(row.name());
    means.push_back({mean, height});
    for (size_t seed = 0; seed < comparison.seeds(); ++seed) {
      seeds.push_back({gap_percent(row.runs[seed].val_loss, baseline.runs[seed].val_loss), height - 0.25});
      extent.push_back(seeds.back().x);
    }
    if (!interval) continue;
    intervals.push_back({{interval->low, height}, {interval->high, height}});
    extent.insert(extent.end(), {interval->low, interval->high});
  }
  Chart chart(
      kWidth, 56 + 24 * static_cast<int>(rows.size()),
      Axis::around("validation loss over that of " + comparison.contenders[0].precision + ", %", extent),
      names);
  chart.rule_at_x(0, kZero);
  if (comparison.within) chart.rule_at_x(*comparison.within, kBound);
  chart.dots(seeds, {"#999"}, 2);
  for (const auto& interval : intervals) chart.line(interval, {Pen::number(1).colour, "none", 2});
  chart.dots(means, Pen::number(1), 4);
  return chart.svg("Gaps to the baseline, with 95% intervals");
}

std::string plot_losses(const Comparison& comparison) {
  const size_t steps = longest_run(comparison);
  const std::vector<Window> windows = windows_of(steps, 100);
  std::vector<std::vector<Point>> curves;
  std::vector<std::vector<Point>> validations;
  std::vector<double> extent;
  for (const Contender& contender : comparison.contenders) {
    std::vector<Point>& curve = curves.emplace_back();
    for (const Window& window : windows) {
      std::vector<double> losses;
      for (const RunRecord& run : contender.runs) {
        if (const double loss = mean_loss(run, window.first, window.end); !std::isnan(loss))
          losses.push_back(loss);
      }
      curve.push_back({window.middle(), estimate_mean(losses).mean});
    }
    validations.emplace_back();
    for (const RunRecord& run : contender.runs) {
      for (const auto& [step, loss] : run.validations) validations.back().push_back({step, loss});
    }
    // A contender that diverged does not stretch the axis, so its curve may leave the plot.
    if (curves.size() > 1 && contender.divergences() > 0) continue;
    add_settled(curve, extent);
    add_settled(validations.back(), extent);
  }
  Axis x = step_axis(steps);
  x.high *= 1.01;  // room for the last dots
  Chart chart(kWidth, 340, x, Axis::around_most("loss", extent));
  mark_events(comparison, chart);
  for (size_t index = 0; index < curves.size(); ++index) {
    chart.line(curves[index], Pen::number(index));
    chart.dots(validations[index], Pen::number(index), 2.5);
  }
  return chart.svg("Loss curves");
}

std::vector<std::string> plot_gaps_over_time(const Comparison& comparison) {
  struct Curves {
    std::vector<Point> mean, low, high;
  };
  const size_t steps = longest_run(comparison);
  std::vector<Curves> all;
  std::vector<double> extent{0};
  const std::vector<size_t> compared = comparison.compared();
  for (const size_t index : compared) {
    const Contender& contender = comparison.contenders[index];
    Curves& curves = all.emplace_back();
    for (const Window& window : windows_of(steps, 40)) {
      const auto [mean, interval] = comparison.gap_over(contender, window.first, window.end);
      curves.mean.push_back({window.middle(), mean});
      if (!interval) continue;
      curves.low.push_back({window.middle(), interval->low});
      curves.high.push_back({window.middle(), interval->high});
    }
    if (contender.divergences() > 0) continue;
    for (const auto* curve : {&curves.mean, &curves.low, &curves.high}) add_settled(*curve, extent);
  }
  std::vector<std::string> plots;
  for (const Curves& curves : all) {
    const size_t index = compared[plots.size()];
    Chart chart(all.size() == 1 ? kWidth : kWidth / (all.size() < 5 ? 2 : 3), 190, step_axis(steps),
                Axis::around_most("gap, %", extent));
    chart.rule_at_y(0, kZero);
    chart.band(curves.low, curves.high, Pen::number(index));
    chart.line(curves.mean, {Pen::number(index).colour});
    plots.push_back(chart.svg("The gap of " + comparison.contenders[index].name() + " over time"));
  }
  return plots;
}

std::string plot_loss_scales(const Comparison& comparison) {
  struct Trace {
    Pen pen;
    std::vector<Point> scale{}, skips{};
  };
  std::vector<Trace> traces;
  std::vector<double> extent;
  for (size_t index = 0; index < comparison.contenders.size(); ++index) {
    for (const RunRecord& run : comparison.contenders[index].runs) {
      Trace trace{Pen::number(index)};
      for (size_t step = 0; step < run.steps.size(); ++step) {
        const Point point{static_cast<double>(step + 1), std::log2(run.steps[step].loss_scale)};
        const auto differs = [&](size_t other) {
          return other >= run.steps.size() || run.steps[other].loss_scale != run.steps[step].loss_scale;
        };
        if (differs(step - 1) || differs(step + 1)) trace.scale.push_back(point);
        if (run.steps[step].skipped) trace.skips.push_back(point);
      }
      if (trace.skips.empty() && std::ranges::all_of(trace.scale, [](Point point) { return point.y == 0; }))
        continue;
      for (const Point& point : trace.scale) extent.insert(extent.end(), {point.y - 1, point.y + 1});
      traces.push_back(trace);
    }
  }
  if (traces.empty()) return {};
  Chart chart(kWidth, 190, step_axis(longest_run(comparison)),
              Axis::around("log₂ of the loss scale", extent));
  for (const Trace& trace : traces) {
    chart.line(trace.scale, trace.pen);
    chart.dots(trace.skips, trace.pen, 3);
  }
  return chart.svg("Loss scales and skipped steps");
}

std::string rounding_map(const Contender& contender) {
  std::vector<std::string> layers;
  std::map<std::string, Row> rows;
  bool has_trace = false;
  for (const RunRecord& run : contender.runs) {
    for (const RoundingSample& sample : run.rounding) {
      if (!rows.contains(sample.layer)) layers.push_back(sample.layer);
      Row& row = rows[sample.layer];
      has_trace = has_trace || std::isfinite(sample.sqnr_db) || sample.underflow >= kVisibleShare;
      for (size_t measure = 0; measure < kMeasures.size(); ++measure) {
        const double value = sample.*kMeasures[measure].figure;
        Mean& mean = row[measure][sample.operand];
        if (std::isfinite(value)) mean = {mean.total + value, mean.count + 1};
      }
    }
  }
  if (!has_trace) return {};
  std::string table = "<table class=map>" + headings();
  for (const std::string& layer : layers) {
    table += "<tr><th>" + escaped(layer);
    for (size_t measure = 0; measure < kMeasures.size(); ++measure) {
      for (const Mean& mean : rows[layer][measure]) table += cell(kMeasures[measure], mean.value());
    }
    table += "\n";
  }
  return table + "</table>\n";
}

}  // namespace mantissa::analysis
