#pragma once

#include <filesystem>

#include "core/function_ref.h"
#include "parallel/world.h"

namespace mantissa {

// Lets several jobs work through one list of tasks side by side. A job is a share of the ranks or, with a
// single rank, a forked process with a share of its threads. Each takes the next free task, so none waits for
// a slow one.
class JobBoard : NonCopyable {
 public:
  // Returns `jobs`, or throws if that many cannot work on this device.
  static int checked(int64_t jobs, const World& world, Device device);

  // All ranks must construct it together.
  JobBoard(const World& world, int64_t jobs, Device device);
  ~JobBoard();

  // This job's ranks.
  const World& own() const { return own_; }
  // Runs `work` in every job, and returns when all have ended. The jobs keep their claims in `folder`, which
  // rank 0 must have locked.
  void run(const std::filesystem::path& folder, FunctionRef<void()> work);
  // True for exactly one of the jobs that ask for this task. All of the job's ranks must call it.
  bool claim(int64_t task) const;

 private:
  const World& world_;
  int jobs_, threads_;
  World own_;
  std::filesystem::path claims_;
};

}  // namespace mantissa
