#pragma once

// Threads for the CPU kernels. A training step runs hundreds of kernels of microseconds each, so it opens a
// single OpenMP region and hands the kernels' tasks to the threads that wait inside.

#include <sched.h>

#include <algorithm>
#include <cstdint>

#include "core/function_ref.h"
#include "core/host_device.h"

namespace mantissa::cpu {

// The cores that this process may use, even after OpenMP has bound the main thread to one of them.
cpu_set_t allowed_cores();
// Sets the default thread count, which `set_thread_count` and OMP_NUM_THREADS override.
void suggest_thread_count(int threads);

// Runs `body` with that many threads, or with 0 the default, and then undoes any `set_thread_count`.
void with_thread_count(int threads, FunctionRef<void()> body);

// Runs `body` on the calling thread, while the other threads wait to serve its `parallel_for` calls.
void with_team(FunctionRef<void()> body);

// Runs every task once, and rethrows the first exception. Each thread starts on its own consecutive range of
// tasks, which keeps rows in one core's cache from kernel to kernel, and then steals from other threads.
void parallel_for(int64_t tasks, FunctionRef<void(int64_t)> task);

// Calls `body(first, last)` in parallel on consecutive ranges of `grain` items, whatever the thread count.
inline void parallel_ranges(int64_t count, int64_t grain, FunctionRef<void(int64_t, int64_t)> body) {
  parallel_for(ceil_div(count, grain),
               [&](int64_t task) { body(task * grain, std::min(count, (task + 1) * grain)); });
}

// Enough elements to be worth a task, and few enough to stay in the L1 cache.
constexpr int64_t kTaskElements = 8192;

inline int64_t rows_per_task(int64_t columns) {
  return std::max<int64_t>(kTaskElements / std::max<int64_t>(columns, 1), 1);
}

}  // namespace mantissa::cpu
