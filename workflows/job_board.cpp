#include "workflows/job_board.h"

#include <chrono>
#include <thread>

#include "core/check.h"
#include "core/files.h"
#include "kernels/cpu/team.h"
#include "kernels/threads.h"
#include "parallel/forked_jobs.h"
#include "parallel/signals.h"
#include "parallel/together.h"

namespace mantissa {

int JobBoard::checked(int64_t jobs, const World& world, Device device) {
  require(jobs >= 1 && jobs <= std::max(kMaxThreads, world.size()), "`jobs` must be from 1 to {}, not {}",
          std::max(kMaxThreads, world.size()), jobs);
  require(jobs == 1 || world.size() > 1 || device == Device::cpu,
          "`jobs` {} needs a rank for each job's GPU; start the command with mpirun -n {}", jobs, jobs);
  return static_cast<int>(jobs);
}

JobBoard::JobBoard(const World& world, int64_t jobs, Device device)
    : world_(world),
      jobs_(checked(jobs, world, device)),
      threads_(thread_count()),
      own_(world, jobs_, device) {
  if (world.size() == 1 && jobs_ > 1) cpu::suggest_thread_count(std::max(threads_ / jobs_, 1));
}

JobBoard::~JobBoard() {
  if (world_.size() == 1 && jobs_ > 1) cpu::suggest_thread_count(threads_);
}

void JobBoard::run(const std::filesystem::path& folder, FunctionRef<void()> work) {
  using namespace std::chrono_literals;
  claims_ = folder / ".claims";
  on_first_rank(world_, [&] {
    if (is_taken(claims_)) remove_path(claims_);
    if (jobs_ > 1) make_folder(claims_);
  });
  if (jobs_ == 1) return work();
  on_all_ranks(world_, [&] {
    require(is_taken(claims_), "rank {} does not see {}; `jobs` needs an `out` that all ranks share",
            world_.rank(), folder);
  });
  if (world_.size() == 1) {
    run_forked(jobs_, work);
  } else {
    // The exit of one rank ends them all, so after SIGTERM a job waits until the others have saved too.
    const SaveSignals signals;
    std::exception_ptr terminated;
    try {
      work();
    } catch (const Terminated&) {
      terminated = std::current_exception();
    }
    // A job may wait here for a whole run, which is longer than a collective's timeout allows.
    const auto mark_of = [&](int job) { return claims_ / fmt::format("job-{}-ended", job); };
    if (own_.is_first()) make_folder(mark_of(world_.rank() / own_.size()));
    for (int job = 0; job < jobs_; ++job) {
      for (; !is_taken(mark_of(job)); std::this_thread::sleep_for(20ms))
        require(is_taken(claims_), "{} was removed or moved while this job was writing to it", folder);
    }
    if (terminated) std::rethrow_exception(terminated);
    world_.communicator().barrier();
  }
  if (world_.is_first()) remove_path(claims_);
}

bool JobBoard::claim(int64_t task) const {
  if (jobs_ == 1) return true;
  // Making a folder is atomic on network file systems too.
  return !from_first_rank(own_, [&] {
            return std::string(create_directory(claims_ / std::to_string(task)) ? "claimed" : "");
          }).empty();
}

}  // namespace mantissa
