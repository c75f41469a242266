#include "workflows/run_log.h"

#include <algorithm>
#include <fstream>
#include <numeric>
#include <utility>

#include "analysis/run_record.h"
#include "core/check.h"
#include "core/host_device.h"
#include "core/json.h"

namespace mantissa {
namespace {

using Scalars = std::vector<std::pair<std::string, double>>;

// A model with more experts than this logs all their loads only every few steps.
constexpr int64_t kLoadsPerStep = 256;

double busiest_over_mean(const std::vector<ExpertLoad>& loads) {
  double most = 0;
  for (const auto& [layer, tokens] : loads) {
    const int64_t total = std::max<int64_t>(std::reduce(tokens.begin(), tokens.end()), 1);
    most = std::max(most, static_cast<double>(std::ranges::max(tokens) * std::ssize(tokens)) /
                              static_cast<double>(total));
  }
  return most;
}

Json to_json(const RoundingError& error) {
  return {{"underflow", error.share(error.underflowed)},
          {"clipping", error.share(error.clipped)},
          {"sqnr_db", error.sqnr_db()}};
}

}  // namespace

RunLog::RunLog(const std::filesystem::path& folder, int64_t steps_done)
    : metrics_(folder / analysis::kMetricsFile, File::Mode::append), events_(folder, steps_done) {
  std::ifstream lines(metrics_.path(), std::ios::binary);
  require(lines.is_open(), "cannot read {}", metrics_.path());
  int64_t kept_bytes = 0;
  for (std::string text; steps_done > 0 && std::getline(lines, text) && !lines.eof();
       kept_bytes += std::ssize(text) + 1) {
    const Json line = Json::parse(text, nullptr, false);
    const double step = number_at(line, "step");
    if (step > static_cast<double>(steps_done)) break;
    if (!(step >= 0)) continue;
    if (number_at(line, "step_ms") >= 0) step_ms_.push_back(number_at(line, "step_ms"));
    if (line.contains("val_loss")) validated_step_ = std::llround(step);
    if (!std::isfinite(number_at(line, "loss") + number_at(line, "grad_norm")) ||
        line.value("skipped", Json()) == true)
      continue;
    // A spike's limits come from the window before it, so two windows are needed.
    if (std::ssize(readings_) > 2 * SpikeDetector::kWindow + 2) readings_.erase(readings_.begin() + 1);
    readings_.push_back({std::llround(step), number_at(line, "loss"), number_at(line, "grad_norm")});
  }
  require(!lines.bad(), "cannot read {}", metrics_.path());
  metrics_.truncate(kept_bytes);
}

bool RunLog::is_ours(const std::filesystem::path& metrics) {
  std::string text;
  if (!std::getline(std::ifstream(metrics, std::ios::binary), text)) return true;
  const Json line = Json::parse(text, nullptr, false);
  return line.contains("step") && (line.contains("loss_scale") || line.contains("val_tokens"));
}

void RunLog::add_step(const StepReport& report, double step_ms, double tokens_per_s) {
  if (std::chrono::steady_clock::now() - seen_in_place_ > std::chrono::seconds(1)) require_in_place();
  step_ms_.push_back(step_ms);
  Scalars scalars{{"loss", report.loss()}, {"grad_norm", report.grad_norm()},
                  {"lr", report.lr()},     {"loss_scale", report.loss_scale()},
                  {"step_ms", step_ms},    {"tokens_per_s", tokens_per_s}};
  Json line{{"step", report.step()}, {"skipped", report.skipped()}};
  if (const std::vector<ExpertLoad>& loads = report.expert_loads(); !loads.empty()) {
    scalars.emplace_back("max_expert_load", busiest_over_mean(loads));
    const int64_t every = ceil_div(std::ssize(loads) * std::ssize(loads[0].tokens), kLoadsPerStep);
    for (const auto& [layer, tokens] : loads) {
      if ((report.step() - 1) % every == 0) line["expert_load"][layer] = tokens;
    }
  }
  for (const auto& [key, value] : scalars) line[key] = value;
  metrics_.append(to_text(line) + "\n");
  scalars.emplace_back("skipped", report.skipped() ? 1 : 0);
  events_.add(report.step(), scalars);
}

void RunLog::add_layers(int64_t step, const std::vector<LayerStats>& layers) {
  Json line{{"step", step}};
  Scalars scalars;
  for (const LayerStats& layer : layers) {
    Json& row = line["layers"][layer.name];
    // TensorBoard groups its charts by what comes before the slash.
    const auto add = [&](const char* key, std::optional<double> value) {
      if (!value) return;
      row[key] = *value;
      scalars.emplace_back(fmt::format("layer_{}/{}", key, layer.name), *value);
    };
    add("grad_norm", layer.grad_norm);
    add("weight_norm", layer.weight_norm);
    add("update_norm", layer.update_norm);
    add("activation_max", layer.activation_max);
    add("attention_logit_max", layer.attention_logit_max);
    for (size_t index = 0; index < layer.operands.size(); ++index) {
      const auto& [amax, scale, error] = layer.operands[index];
      if (error.elements == 0) continue;
      const std::string operand = analysis::operand_key(index);
      Json& figures = row[operand] = to_json(error);
      figures["amax"] = amax;
      figures["scale"] = scale;
      for (const char* key : {"amax", "scale", "underflow", "clipping"})
        scalars.emplace_back(fmt::format("{}/{}/{}", key, layer.name, operand), figures[key]);
    }
  }
  metrics_.append(to_text(line) + "\n");
  events_.add(step, scalars);
}

void RunLog::add_validation(int64_t step, const Validation& validation) {
  if (std::exchange(validated_step_, step) == step) return;
  Scalars scalars{{"val_loss", validation.loss.loss}};
  for (const auto& [name, value] : validation.metrics) scalars.emplace_back("val_" + name, value);
  Json line{{"step", step}, {"val_tokens", validation.loss.count}};
  for (const auto& [key, value] : scalars) line[key] = value;
  metrics_.append(to_text(line) + "\n");
  events_.add(step, scalars);
}

void RunLog::add_rounding(int64_t step, const std::vector<LayerRounding>& layers) {
  Json rows = Json::array();
  for (const auto& [layer, operands] : layers) {
    Json& row = rows.emplace_back(Json{{"layer", layer}});
    for (size_t index = 0; index < operands.size(); ++index) {
      if (operands[index].elements > 0) row[analysis::operand_key(index)] = to_json(operands[index]);
    }
  }
  metrics_.append(to_text({{"step", step}, {"rounding", rows}}) + "\n");
}

void RunLog::require_in_place() {
  require(
      metrics_.is_at_its_path(),
      "{} was removed or moved while the run was writing to it; stopping, since the results would be lost",
      metrics_.path());
  seen_in_place_ = std::chrono::steady_clock::now();
}

void RunLog::sync() {
  metrics_.sync();
  events_.sync();
}

void RunLog::finish() {
  require_in_place();
  metrics_.finish();
  events_.finish();
}

}  // namespace mantissa
