#include "cli/status.h"

#include <fmt/format.h>

#include <cmath>
#include <utility>

#include "cli/host.h"
#include "core/check.h"
#include "core/gpu.h"
#include "core/gpu_defects.h"
#include "core/text.h"
#include "workflows/run.h"

namespace mantissa::cli {

double seconds_since(Clock::time_point start) {
  return std::chrono::duration<double>(Clock::now() - start).count();
}

std::string describe_duration(double seconds) {
  const int64_t whole = std::llround(seconds);
  if (whole < 60) return fmt::format("{} s", whole);
  if (whole < 3600) return fmt::format("{} min {:02} s", whole / 60, whole % 60);
  return fmt::format("{} h {:02} min", whole / 3600, whole / 60 % 60);
}

void print_table(const Table& rows) { fmt::print("{}", aligned(rows)); }

Status::Status(const World& world) : world_(world), on_terminal_(host().rewrites_lines()) {}

void Status::say(const std::string& line) {
  clear_progress();
  if (world_.is_first()) host().show(line + "\n");
}

void Status::note_idle(bool applies, std::string_view flag, std::string_view reason) {
  if (applies) note(fmt::format("{} has no effect, because {}", flag, reason));
}

Feedback Status::feedback() {
  return {[this](const std::string& line) { note(line); },
          [this](const std::string& label) { return bar(label); }};
}

ModelFolder Status::open_model(const std::string& path, const std::string& adapter) {
  require(!path.empty(), "name a model folder with --model");
  ModelFolder folder = with_adapter(mantissa::open_model(path, world_.is_first()), adapter);
  notes(folder.notes());
  return folder;
}

void Status::note_if_unrounded(const ModelFolder& folder, const Precision& precision) {
  if (folder.qat_formats().empty() || precision.is_qat()) return;
  note("these are the unrounded weights of a QAT run; `mantissa quantize` makes the model that it trained");
}

void Status::say_hardware(Device device, std::string_view asked) {
  say("device     " + describe_hardware(world_, device));
  if (device == Device::cuda) {
    for (const std::string& defect : cuda::describe_defects()) note(defect);
    return;
  }
  if (lower_case(asked) == "auto")
    say("           --device auto took the CPU, since " + cuda::survey().problem);
  if (world_.idle_cores() > 0) {
    note(fmt::format("the launcher's binding leaves {} idle; add --bind-to none to mpirun, or more ranks",
                     counted(world_.idle_cores(), "core")));
  }
}

bool Status::progress_is_due() const {
  return world_.is_first() && seconds_since(last_progress_) >= (on_terminal_ ? 0.2 : 3);
}

void Status::show_progress(const std::string& line) {
  last_progress_ = Clock::now();
  if (!on_terminal_ || !world_.is_first()) return say(line);
  host().show(fmt::format("\r{}\x1B[K", line));
  progress_shows_ = true;
}

Progress Status::bar(std::string label) {
  return [this, label = std::move(label), start = Clock::now()](double share) {
    host().throw_if_interrupted();
    if (share <= 0 || !progress_is_due()) return;
    constexpr size_t kWidth = 20;
    show_progress(fmt::format("{:<10} [{:.<{}}] {:.0f}%  {} left", label,
                              std::string(static_cast<size_t>(share * kWidth), '#'), kWidth, 100 * share,
                              describe_duration(seconds_since(start) * (1 - share) / share)));
  };
}

Batches Status::with_progress(const Batches& batches) {
  return {batches.count, [batches, show = bar("measuring")](int64_t index) {
            show(static_cast<double>(index) / static_cast<double>(batches.count));
            return batches.at(index);
          }};
}

void Status::clear_progress() {
  if (std::exchange(progress_shows_, false)) host().show("\r\x1B[K");
}

}  // namespace mantissa::cli
