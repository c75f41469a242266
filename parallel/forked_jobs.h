#pragma once

#include "core/function_ref.h"

namespace mantissa {

// Call it before a fork: a child inherits no threads, and OpenMP would wait for ever for those of its pool.
// Returns whether it could.
bool release_threads();

// Runs `work` in `count` copies of this process at once, and waits for them. SIGTERM and SIGUSR1 are passed
// on. If one copy fails, the others get SIGTERM, and this throws the first one's error. The copies can use
// neither MPI nor a GPU.
void run_forked(int count, FunctionRef<void()> work);

}  // namespace mantissa
