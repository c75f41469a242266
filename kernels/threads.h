#pragma once

namespace mantissa {

constexpr int kMaxThreads = 1024;

// Threads that the CPU kernels use. Until set, it is OpenMP's default; `World` sets this rank's share.
int thread_count();
void set_thread_count(int threads);

}  // namespace mantissa
