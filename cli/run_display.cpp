#include "cli/run_display.h"

#include <fmt/format.h>

namespace mantissa::cli {

void RunDisplay::on_start(const Engine& /*engine*/) {
  steps_seen_ = 0;
  start_ = Clock::now();
}

void RunDisplay::on_step(const StepReport& report) {
  host().on_step(report, run_, seed_);
  const double each = seconds_since(start_) / static_cast<double>(std::max<int64_t>(steps_seen_++, 1));
  // Loading a checkpoint comes before the first step, so time the others from its end.
  if (steps_seen_ == 1) start_ = Clock::now();
  const bool at_an_end = steps_seen_ == 1 || report.step() == steps_;
  if (!status_.progress_is_due() && (!at_an_end || !label_.empty())) return;
  const double steps_left = static_cast<double>(steps_) * static_cast<double>(1 + runs_to_come_) -
                            static_cast<double>(report.step());
  status_.show_progress(
      fmt::format("{}step {}/{}  loss {:.4f}  {} tokens/s  {} left{}", label_, report.step(), steps_,
                  report.loss(), with_commas(std::llround(static_cast<double>(tokens_per_step_) / each)),
                  describe_duration(each * steps_left),
                  report.skipped_steps() > 0 ? fmt::format("  {} skipped", report.skipped_steps()) : ""));
}

}  // namespace mantissa::cli
