#pragma once

#include "cli/host.h"
#include "cli/status.h"
#include "workflows/compare.h"

namespace mantissa::cli {

// Shows the progress, notes and spikes of a run, or of one run after another.
class RunDisplay : public CompareObserver {
 public:
  RunDisplay(Status& status, int64_t steps, int64_t tokens_per_step)
      : status_(status), steps_(steps), tokens_per_step_(tokens_per_step) {}

  void on_start(const Engine& engine) override;
  void on_step(const StepReport& report) override;
  void on_spike(const Spike& spike) override { status_.say("spike      " + label_ + spike.describe()); }
  void on_verdict(const Spike& spike) override { status_.say("verdict    " + spike.verdict); }
  void on_note(const std::string& note) override { status_.note(note); }
  bool should_stop() override { return host().is_interrupted(); }

  bool has_stepped() const { return steps_seen_ > 0; }

 protected:
  Status& status_;
  std::string label_;  // names the run, in a comparison
  std::string run_;
  int64_t seed_ = 0, runs_to_come_ = 0;
  int64_t steps_, tokens_per_step_;

 private:
  int64_t steps_seen_ = 0;
  Clock::time_point start_;
};

}  // namespace mantissa::cli
