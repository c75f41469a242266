#include "kernels/cpu/team.h"

#include <omp.h>

#include <atomic>
#include <chrono>
#include <cstdlib>
#include <exception>
#include <thread>
#include <utility>
#include <vector>

#include "core/check.h"
#include "kernels/threads.h"

namespace mantissa {
namespace {

std::atomic<int> chosen_threads = 0;
std::atomic<int> suggested_threads = 0;

}  // namespace

int thread_count() {
  static const int kOpenMpDefault = std::min(omp_get_max_threads(), kMaxThreads);
  if (chosen_threads > 0) return chosen_threads;
  return suggested_threads > 0 ? suggested_threads.load() : kOpenMpDefault;
}

void set_thread_count(int threads) {
  require(threads >= 1 && threads <= kMaxThreads, "`threads` must be from 1 to {}, not {}", kMaxThreads,
          threads);
  chosen_threads = threads;
}

namespace cpu {
namespace {

constexpr size_t kCacheLine = 64;

// Waits for `done`. Spins for the usual gap between two kernels, and then yields, since the awaited thread
// may need this core. Returns false once the wait is long enough that sleeping would be better.
template <class Condition>
bool wait_briefly(const Condition& done) {
  using Clock = std::chrono::steady_clock;
  const auto start = Clock::now();
  while (!done()) {
    const auto waited = Clock::now() - start;
    if (waited > std::chrono::milliseconds(2)) return false;
    if (waited > std::chrono::microseconds(20)) std::this_thread::yield();
  }
  return true;
}

class Team {
 public:
  explicit Team(int size) : shares_(size) {}

  void run(int64_t tasks, const FunctionRef<void(int64_t)>& task) {
    const int64_t size = std::ssize(shares_);
    for (int64_t member = 0; member < size; ++member) {
      shares_[member].next.store(ceil_div(tasks * member, size), std::memory_order_relaxed);
      shares_[member].end = ceil_div(tasks * (member + 1), size);
    }
    task_ = &task;
    announce();
    work(task, 0);
    // Every task has been claimed. A thread that wakes late finds no work, so wait only for the busy threads.
    task_ = nullptr;
    while (!wait_briefly([&] { return busy_ == 0; })) {
    }
    if (failed_.exchange(false)) std::rethrow_exception(std::exchange(error_, nullptr));
  }

  void serve(int member) {
    for (int seen = 0; !dismissed_;) {
      if (!wait_briefly([&] { return announcements_ != seen; })) announcements_.wait(seen);
      seen = announcements_;
      ++busy_;
      if (const auto* task = task_.load()) work(*task, member);
      --busy_;
    }
  }

  void dismiss() {
    dismissed_ = true;
    announce();
  }

 private:
  struct alignas(kCacheLine) Share {
    std::atomic<int64_t> next = 0;
    int64_t end = 0;
  };

  void announce() {
    ++announcements_;
    announcements_.notify_all();
  }

  void work(const FunctionRef<void(int64_t)>& task, size_t member) {
    for (size_t offset = 0; offset < shares_.size(); ++offset) {
      Share& share = shares_[(member + offset) % shares_.size()];
      while (share.next.load(std::memory_order_relaxed) < share.end) {
        try {
          if (const int64_t index = share.next++; index < share.end) task(index);
        } catch (...) {
          if (!failed_.exchange(true)) error_ = std::current_exception();
        }
      }
    }
  }

  std::vector<Share> shares_;
  std::exception_ptr error_;
  std::atomic<bool> failed_ = false;
  alignas(kCacheLine) std::atomic<int> announcements_ = 0;
  std::atomic<const FunctionRef<void(int64_t)>*> task_ = nullptr;
  std::atomic<bool> dismissed_ = false;
  alignas(kCacheLine) std::atomic<int> busy_ = 0;
};

thread_local Team* led_team = nullptr;
thread_local bool inside_task = false;

}  // namespace

cpu_set_t allowed_cores() {
  cpu_set_t cores{};
  sched_getaffinity(0, sizeof cores, &cores);
  for (int place = 0; place < omp_get_num_places(); ++place) {
    std::vector<int> ids(omp_get_place_num_procs(place));
    omp_get_place_proc_ids(place, ids.data());
    for (const int id : ids) CPU_SET(id, &cores);
  }
  return cores;
}

void suggest_thread_count(int threads) {
  if (std::getenv("OMP_NUM_THREADS") == nullptr) suggested_threads = std::min(threads, kMaxThreads);
}

void with_thread_count(int threads, FunctionRef<void()> body) {
  const struct Restore {
    int before;
    ~Restore() { chosen_threads = before; }
  } restore{chosen_threads.exchange(std::min(threads, kMaxThreads))};
  body();
}

void with_team(FunctionRef<void()> body) {
  if (led_team != nullptr || inside_task) return body();
  const int size = thread_count();
  Team team(size);
  std::exception_ptr error;
#pragma omp parallel num_threads(size)
  {
    // Tasks call oneDNN, which must not plan for threads of its own.
    omp_set_num_threads(1);
    if (const int member = omp_get_thread_num(); member > 0) {
      inside_task = true;
      team.serve(member);
      inside_task = false;
    } else {
      led_team = &team;
      try {
        body();
      } catch (...) {
        error = std::current_exception();
      }
      led_team = nullptr;
      team.dismiss();
    }
  }
  if (error) std::rethrow_exception(error);
}

void parallel_for(int64_t tasks, FunctionRef<void(int64_t)> task) {
  if (tasks <= 1 || inside_task) {
    for (int64_t index = 0; index < tasks; ++index) task(index);
    return;
  }
  with_team([&] {
    struct Inside {
      Inside() { inside_task = true; }
      ~Inside() { inside_task = false; }
    } const inside;
    led_team->run(tasks, task);
  });
}

}  // namespace cpu
}  // namespace mantissa
