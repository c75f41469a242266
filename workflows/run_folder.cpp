#include "workflows/run_folder.h"

#include <algorithm>

#include "analysis/report.h"
#include "core/check.h"
#include "core/json.h"
#include "core/safetensors.h"
#include "core/text.h"
#include "parallel/together.h"
#include "train/checkpoint/directory.h"
#include "train/checkpoint/progress.h"
#include "workflows/comparison_folder.h"
#include "workflows/config.h"

namespace mantissa {
namespace {

using analysis::kDivergenceFile;
using analysis::kHistoryFile;
using analysis::kMetricsFile;
using analysis::kReportFile;
using analysis::kSummaryFile;
using analysis::Phase;

// The summary comes first, because it marks the run as finished.
constexpr std::array kResults{kSummaryFile, kDivergenceFile, kReportFile, kProfileFile,
                              "model",      "adapter",       "draft"};
constexpr std::array kRecords{kMetricsFile, kHistoryFile, kConfigFile};

bool has_content(const std::filesystem::path& path) {
  std::error_code unreadable;
  return is_taken(path) && !is_empty(path, unreadable);
}

std::filesystem::path aside_in(const std::filesystem::path& run, int64_t number) {
  return run / "set-aside" / fmt::format("{:03}", number);
}

std::filesystem::path operands_of(int64_t step) { return fmt::format("spikes/step-{:08}.safetensors", step); }

std::filesystem::path create_next_run() {
  make_folder("runs");
  for (int number = 1;; ++number) {
    // Creating the folder is the test that it is free, so runs that start together get different folders.
    std::filesystem::path next = fmt::format("runs/{:03}", number);
    std::error_code error;
    if (create_directory(next, error)) return next;
    require(!error || error == std::errc::file_exists, "cannot create the folder {}: {}", next,
            error.message());
  }
}

}  // namespace

std::string RunSummary::json(int indent) const {
  Json all{{"precision", precision},
           {"device", name_of(device)},
           {"parameters", parameters},
           {"steps", steps},
           {"ranks", ranks},
           {"val_loss", val_loss},
           {"median_step_ms", median_step_ms},
           {"tokens_per_s", tokens_per_s},
           {"skipped_steps", skipped_steps},
           {"spikes", spikes},
           {"peak_bytes_per_rank", peak_bytes_per_rank}};
  if (!metrics.empty()) all["metrics"] = metrics;
  return to_text(all, indent) + "\n";
}

RunFolder::Past RunFolder::Past::from_text(const std::string& text) {
  const Json json = Json::parse(text);
  Past past{json[0], json[1], json[2], json[3], json[4]};
  for (const Json& reading : json[5]) past.readings.push_back({reading[0], reading[1], reading[2]});
  return past;
}

std::string RunFolder::Past::to_text() const {
  Json list = Json::array();
  for (const auto& [step, loss, grad_norm] : readings) list.push_back({step, loss, grad_norm});
  return mantissa::to_text({skipped_samples, rollbacks, latest_rollback, latest_spike, spikes, list});
}

void require_no_file(const std::filesystem::path& out) {
  std::error_code absent;
  require(!exists(out, absent) || is_directory(out, absent), "`out` {} is a file; name a folder", out);
}

bool RunFolder::holds_a_run(const std::filesystem::path& path) {
  if (analysis::RunHistory::read(path)) return true;
  // The first release wrote no history.
  return is_taken(path / kMetricsFile) && RunLog::is_ours(path / kMetricsFile) &&
         (is_taken(path / kConfigFile) || has_content(path / kMetricsFile)) && !ComparisonFolder::is_at(path);
}

void RunFolder::require_usable(const std::filesystem::path& path, bool resume) {
  if (path.empty()) return;
  require_no_file(path);
  require(!ComparisonFolder::is_at(path),
          "{} holds a comparison, which `mantissa compare` continues; choose another `out`", path);
  const bool has_checkpoints = !CheckpointDirectory::steps_in(path).empty();
  const bool is_ours = holds_a_run(path);
  // A job that was killed before it logged a step has left nothing worth keeping.
  if (is_ours &&
      (resume || (!has_checkpoints && !has_content(path / kMetricsFile) && !has_content(model_in(path)))))
    return;
  require(resume || (!is_ours && !has_checkpoints),
          "{} already holds a run; continue it with `resume`, choose another `out`, or remove it", path);
  const auto require_free = [&](const char* name) {
    require(!has_content(path / name),
            "{} has a {} that no run wrote, and nothing is overwritten; choose another `out`", path, name);
  };
  std::ranges::for_each(kResults, require_free);
  std::ranges::for_each(kRecords, require_free);
  // Checkpoints may have been copied here to be resumed, and a job that was killed in its first save leaves a
  // draft.
  for (const std::filesystem::path& entry : entries_of(path / "checkpoints")) {
    if (!entry.filename().native().starts_with("step-")) require_free("checkpoints");
  }
}

std::filesystem::path RunFolder::chosen(const Communicator& ranks, const std::filesystem::path& out) {
  return from_first_rank(ranks, [&] { return (out.empty() ? create_next_run() : out).native(); });
}

RunFolder::RunFolder(std::filesystem::path path)
    : history(analysis::RunHistory::read(path).value_or(analysis::RunHistory())), path_(std::move(path)) {
  for (const std::filesystem::path& folder :
       {path_, model_in(path_), adapter_in(path_), draft_in(path_), path_ / "spikes"})
    remove_drafts(folder);
  finish_setting_aside();
}

bool RunFolder::has_other_settings(const RunSettings& settings) const {
  return !history.phases.empty() &&
         !changed_settings(history.phases.back().settings, analysis::as_stored(settings)).empty();
}

std::string RunFolder::obstacle_to_restart(const RunSettings& settings, const std::string& config,
                                           int64_t steps) const {
  if (!is_taken(path_ / kSummaryFile)) return {};
  if (const double done = number_at(read_json_object(path_ / kSummaryFile), "steps");
      done > static_cast<double>(steps))
    return message("{:.0f} steps, which is more than `steps` {}", done, steps);
  if (!config.empty() && is_taken(path_ / kConfigFile)) {
    if (const auto changed =
            settings_that_differ(ConfigFile(path_ / kConfigFile).config(), parse_config(config));
        !changed.empty())
      return "another " + changed[0];
  }
  if (!has_other_settings(settings)) return {};
  return fmt::format("other settings ({})",
                     changed_settings(history.phases.back().settings, analysis::as_stored(settings))[0]);
}

RunFolder::Past RunFolder::begin(const Beginning& beginning) {
  if (beginning.goes_back) prepare_to_set_aside(beginning.step);
  add_phase(beginning);
  // Rollbacks stay on record across a resume or another rollback, but not when the user goes back past them.
  const bool keeps_rollbacks = !beginning.goes_back || beginning.is_rollback;
  std::erase_if(history.spikes, [&](const Spike& spike) {
    return spike.step > beginning.step && !(spike.rolled_back && keeps_rollbacks);
  });
  history.write(path_);
  finish_setting_aside();
  for (const char* name : {kSummaryFile, kDivergenceFile, kReportFile}) remove_path(path_ / name);
  log.emplace(path_, beginning.step);
  if (!beginning.config.empty()) {
    const char* warning = history.phases.size() > 1
                              ? "# The run had other settings at first, or left out batches. `mantissa train "
                                "--repeat FOLDER` repeats all of it.\n"
                              : "";
    write_file(path_ / kConfigFile, warning + beginning.config);
  }

  const Phase& phase = history.phases.back();
  Past past{.skipped_samples = phase.after_step == beginning.step ? phase.skipped_samples : 0,
            .readings = log->earlier_readings()};
  for (const Phase& earlier : history.phases) {
    if (earlier.skipped_samples > 0) past.latest_rollback = earlier.after_step;
  }
  for (const Spike& spike : history.spikes) {
    past.spikes.push_back(spike.step);
    spike.rolled_back ? ++past.rollbacks : past.latest_spike = spike.step;
  }
  return past;
}

void RunFolder::add_phase(const Beginning& beginning) {
  std::vector<Phase>& phases = history.phases;
  if (phases.empty() && beginning.step > 0) {
    // The folder has no history, so only its checkpoint and its config tell how the run began.
    const std::filesystem::path config = path_ / kConfigFile;
    phases.push_back({.settings = analysis::as_stored(beginning.checkpoint_settings),
                      .config = is_taken(config) ? read_file(config, kMaxConfigBytes) : beginning.config});
  }
  Phase phase{beginning.step,
              beginning.skipped_samples,
              analysis::as_stored(beginning.settings),
              {},
              beginning.config};
  for (; !phases.empty() && phases.back().after_step >= beginning.step; phases.pop_back()) {
    // The checkpoint is from before any batches were left out at its step, so a plain resume leaves them out
    // again.
    if (phases.back().after_step == beginning.step && !beginning.goes_back)
      phase.skipped_samples = phases.back().skipped_samples;
  }
  if (!phases.empty()) phase.changes = changed_settings(phases.back().settings, phase.settings);
  if (phase.skipped_samples > 0)
    phase.changes.push_back("the run left out " + counted(phase.skipped_samples, "sample"));
  if (phases.empty() || !phase.changes.empty()) return phases.push_back(phase);
  // The first release recorded fewer settings, and the new ones can be compared from now on.
  phases.back().settings = phase.settings;
}

void RunFolder::prepare_to_set_aside(int64_t after_step) {
  int64_t number = 1;
  while (is_taken(aside_in(path_, number))) ++number;
  make_folder(aside_in(path_, number));
  for (const char* name : kRecords) {
    if (is_taken(path_ / name)) copy_durably(path_ / name, aside_in(path_, number) / name);
  }
  history.setting_aside = {after_step, number};
}

void RunFolder::finish_setting_aside() {
  if (!history.setting_aside) return;
  const auto [after_step, number] = *history.setting_aside;
  const std::filesystem::path aside = aside_in(path_, number);
  const auto move = [&](const std::filesystem::path& from, const std::filesystem::path& to) {
    make_folder(to.parent_path());
    rename_durably(from, to);
  };
  for (const char* name : kResults) {
    if (is_taken(path_ / name)) move(path_ / name, aside / name);
  }
  for (const int64_t step : CheckpointDirectory::steps_in(path_)) {
    if (step > after_step)
      move(CheckpointDirectory::checkpoint_of(path_, step), CheckpointDirectory::checkpoint_of(aside, step));
  }
  for (const std::filesystem::path& file : entries_of(path_ / "spikes")) {
    const std::filesystem::path name = "spikes" / file.filename();
    // The steps have leading zeros, so the names sort like the steps.
    if (file.filename().native().starts_with("step-") && name > operands_of(after_step))
      move(file, aside / name);
  }
  history.setting_aside.reset();
  history.write(path_);
}

void RunFolder::record_spike(const Spike& spike, const std::vector<LayerStats>& layers,
                             const std::map<std::string, Tensor>& operands) {
  log->require_in_place();
  std::vector<LayerRounding> rounding;
  for (const LayerStats& layer : layers) {
    LayerRounding own{layer.name};
    std::ranges::transform(layer.operands, own.operands.begin(), &OperandStats::error);
    if (own.operands[0].elements > 0) rounding.push_back(own);
  }
  log->add_rounding(spike.step, rounding);
  history.spikes.push_back(spike);
  history.write(path_);
  if (operands.empty()) return;
  std::vector<StoredTensor> tensors;
  tensors.reserve(operands.size());
  for (const auto& [name, values] : operands)
    tensors.push_back({name, stored_type_of(values.dtype()), values.shape()});
  make_folder(path_ / "spikes");
  write_safetensors(path_ / operands_of(spike.step), tensors, {{"format", "pt"}},
                    [&](size_t index, int64_t /*written*/) { return operands.at(tensors[index].name); });
}

void RunFolder::record_divergence(const std::string& reason) {
  write_file(path_ / kDivergenceFile, reason + "\n");
}

void RunFolder::finish(const RunSummary& summary) {
  log->finish();
  write_file(path_ / kSummaryFile, summary.json(2));
}

}  // namespace mantissa
