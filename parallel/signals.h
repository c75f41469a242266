#pragma once

#include <csignal>
#include <cstdint>

#include "core/error.h"
#include "core/non_copyable.h"

namespace mantissa {

enum class SaveRequest : uint8_t { none, save, save_and_stop };

// Thrown on all of a run's ranks once it has saved on SIGTERM.
class Terminated : public Error {
 public:
  using Error::Error;
};

// Makes SIGUSR1 request a checkpoint instead of ending the process, for the rest of the process's life.
void catch_save_signal();

// Catches SIGUSR1 as above. While this object exists, SIGTERM also requests a checkpoint, and then a stop.
class SaveSignals : NonCopyable {
 public:
  SaveSignals();
  ~SaveSignals();

  // Returns and clears the strongest request that has arrived since the last call.
  static SaveRequest take();
  static bool stop_is_waiting();

 private:
  struct sigaction earlier_ {};
};

}  // namespace mantissa
