#pragma once

// Threads for the CPU kernels. A step runs some hundred kernels of microseconds each, so it opens one
// OpenMP region and hands the kernels' tasks to the threads that wait inside.

#include <sched.h>

#include <algorithm>
#include <cstdint>

#include "core/function_ref.h"
#include "core/host_device.h"

namespace mantissa::cpu {

// The cores that this process may use, even once OpenMP has bound its first thread to one of them.
cpu_set_t allowed_cores();
// The thread count to use unless `set_thread_count` or OMP_NUM_THREADS gives one.
void suggest_thread_count(int threads);

// Runs `body` on the calling thread while the others stand by for its `parallel_for` calls.
void with_team(FunctionRef<void()> body);

// Runs every task once, and rethrows what one of them throws. A thread starts on its own consecutive
// share, which keeps rows in one core's cache from kernel to kernel, and then helps the others.
void parallel_for(int64_t tasks, FunctionRef<void(int64_t)> task);

// Calls `body(first, last)` on consecutive ranges of `grain`, whatever the thread count.
inline void parallel_ranges(int64_t count, int64_t grain, FunctionRef<void(int64_t, int64_t)> body) {
  parallel_for(ceil_div(count, grain),
               [&](int64_t task) { body(task * grain, std::min(count, (task + 1) * grain)); });
}

// Enough elements to be worth a task, and few enough to stay in the first-level cache.
constexpr int64_t kTaskElements = 8192;

inline int64_t rows_per_task(int64_t columns) {
  return std::max<int64_t>(kTaskElements / std::max<int64_t>(columns, 1), 1);
}

}  // namespace mantissa::cpu
