#include "recipes/cli/run_folder.h"

#include "core/check.h"
#include "core/json.h"

namespace mantissa::cli {
namespace {

constexpr const char* kMetrics = "metrics.jsonl";
constexpr const char* kSummary = "summary.json";
constexpr const char* kConfig = "config.textproto";

std::filesystem::path created(const std::filesystem::path& path) {
  make_folder(path.empty() ? "runs" : path);
  if (!path.empty()) return path;
  for (int number = 1;; ++number) {
    // Creating it is the test, so two runs that start together get different ones.
    std::filesystem::path next = fmt::format("runs/{:03}", number);
    std::error_code error;
    if (create_directory(next, error)) return next;
    require(!error || error == std::errc::file_exists, "cannot create the folder {}: {}", next,
            error.message());
  }
}

}  // namespace

std::string RunSummary::json(int indent) const {
  return to_text({{"precision", precision},
                  {"device", name_of(device)},
                  {"parameters", parameters},
                  {"steps", steps},
                  {"ranks", ranks},
                  {"val_loss", val_loss},
                  {"median_step_ms", median_step_ms},
                  {"tokens_per_s", tokens_per_s},
                  {"skipped_steps", skipped_steps},
                  {"peak_bytes_per_rank", peak_bytes_per_rank}},
                 indent) +
         "\n";
}

void RunFolder::require_unused(const std::filesystem::path& path) {
  std::error_code absent;
  require(!exists(path, absent) || is_directory(path, absent), "--out {} is a file; name a folder", path);
  for (const char* name : {kMetrics, kSummary, kConfig, "model", "checkpoints"}) {
    require(!exists(path / name, absent),
            "{} already holds a run (it has {}); choose another --out, or remove it", path, name);
  }
}

RunFolder::RunFolder(const std::filesystem::path& path, const std::string& config)
    : path_(created(path)), metrics_(path_ / kMetrics, File::Mode::create), events_(path_) {
  write_file(path_ / kConfig, config);
}

void RunFolder::log_step(const StepReport& report, double step_ms, double tokens_per_s) {
  metrics_.append(to_text({{"step", report.step()},
                           {"loss", report.loss()},
                           {"grad_norm", report.grad_norm()},
                           {"lr", report.lr()},
                           {"loss_scale", report.loss_scale()},
                           {"skipped", report.skipped()},
                           {"step_ms", step_ms},
                           {"tokens_per_s", tokens_per_s}}) +
                  "\n");
  events_.add(report.step(), {{"loss", report.loss()},
                              {"grad_norm", report.grad_norm()},
                              {"lr", report.lr()},
                              {"loss_scale", report.loss_scale()},
                              {"skipped", report.skipped() ? 1 : 0},
                              {"step_ms", step_ms},
                              {"tokens_per_s", tokens_per_s}});
}

void RunFolder::log_validation(int64_t step, const Evaluation& validation) {
  metrics_.append(to_text({{"step", step}, {"val_loss", validation.loss}, {"val_tokens", validation.count}}) +
                  "\n");
  events_.add(step, {{"val_loss", validation.loss}});
}

void RunFolder::finish(const RunSummary& summary) {
  metrics_.finish();
  events_.finish();
  write_file(path_ / kSummary, summary.json(2));
}

}  // namespace mantissa::cli
