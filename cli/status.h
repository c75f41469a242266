#pragma once

#include <chrono>
#include <string>

#include "core/non_copyable.h"
#include "core/progress.h"
#include "core/text.h"
#include "data/batch.h"
#include "parallel/world.h"
#include "precision/precision.h"
#include "workflows/inputs.h"

namespace mantissa::cli {

using Clock = std::chrono::steady_clock;

double seconds_since(Clock::time_point start);
// Formats a duration, such as "45 s", "3 min 20 s" or "2 h 05 min".
std::string describe_duration(double seconds);

// Prints to standard output.
void print_table(const Table& rows);

// Prints status messages to standard error, on rank 0 only. On a terminal, progress rewrites a single line.
// In a log or under `mpirun`, it prints a new line every few seconds.
class Status : NonCopyable {
 public:
  explicit Status(const World& world);
  ~Status() { clear_progress(); }

  void say(const std::string& line);
  void note(const std::string& line) { say("note       " + line); }
  void notes(const std::vector<std::string>& lines) {
    for (const std::string& line : lines) note(line);
  }
  // Notes that a flag has no effect, if `applies`.
  void note_idle(bool applies, std::string_view flag, std::string_view reason);
  // The `Status` must outlive the result.
  Feedback feedback();
  // Opens the model that --model names, with any --adapter, and prints its notes.
  ModelFolder open_model(const std::string& path, const std::string& adapter = "");
  void note_if_unrounded(const ModelFolder& folder, const Precision& precision);
  // Prints the device, the reason if --device auto chose the CPU, and a note if cores are left idle.
  void say_hardware(Device device, std::string_view asked);

  bool progress_is_due() const;
  void show_progress(const std::string& line);
  // Returns a progress bar that estimates the time left, timing from this call. The `Status` must outlive it.
  Progress bar(std::string label);
  // Wraps `batches` so that reading them shows a progress bar. The `Status` must outlive the result.
  Batches with_progress(const Batches& batches);

  // Erases the progress line. Call it before writing to standard output.
  void clear_progress();

 private:
  const World& world_;
  bool on_terminal_;
  bool progress_shows_ = false;
  Clock::time_point last_progress_ = Clock::now();
};

}  // namespace mantissa::cli
