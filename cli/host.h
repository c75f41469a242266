#pragma once

#include <filesystem>
#include <string>

#include "train/step_report.h"

namespace mantissa::cli {

// The program that a command runs in. This class is the terminal's; the Python package derives its own.
class Host {
 public:
  virtual ~Host() = default;

  // Takes what --json prints, and the folder of the run or comparison, if there is one.
  virtual void give(const std::string& json, const std::filesystem::path& folder = {});
  // Shows messages and progress.
  virtual void show(const std::string& text);
  // Whether a carriage return lets progress rewrite its line.
  virtual bool rewrites_lines() const;
  virtual bool may_fork() const { return true; }

  // `run` is empty, or in a comparison the precision's name.
  virtual void on_step(const StepReport& /*report*/, const std::string& /*run*/, int64_t /*seed*/) {}
  // Once this is true, training saves a checkpoint and returns, and all other work throws.
  virtual bool is_interrupted() { return false; }
  void throw_if_interrupted();
};

Host& host();
// Returns the host that was in place.
Host& exchange_host(Host& next);

}  // namespace mantissa::cli
