// The CUDA backend's interface to the rest of the program. A build without CUDA has the same functions.
#pragma once

#include <string>
#include <vector>

#include "core/device_runtime.h"

namespace mantissa::cuda {

struct Gpu {
  std::string name;
  std::string uuid;
  int capability = 0;  // 90 for sm_90
  int multiprocessors = 0;
  int64_t memory_bytes = 0;
  int64_t shared_bytes = 0;  // the most shared memory that one thread block can use
};

struct Survey {
  std::vector<Gpu> gpus;
  std::string problem;  // why `gpus` is empty, if it is
  std::string driver;   // the CUDA version that the driver supports; empty without a driver
  std::string runtime;  // the CUDA version of this build; empty without CUDA
};

// Lists the usable GPUs, without creating a CUDA context or loading cuBLASLt, cuDNN or NCCL.
const Survey& survey();

// Selects this process's GPU by its index in `survey().gpus`. The default is GPU 0.
void use_gpu(int index);
const Gpu& gpu();
DeviceRuntime& runtime();

// Queues the kernels and copies of `work` on `stream`, a cudaStream_t of another library's. They still run
// after all our earlier ones and before all later ones, which the reuse of freed memory relies on.
void on_stream(void* stream, FunctionRef<void()> work);

struct LibraryReport {
  std::string name;
  std::string version, path;
  std::string problem;  // empty if the library can be used
};

// Tries to load cuBLASLt, cuDNN and NCCL, and reports on each. It needs no GPU.
std::vector<LibraryReport> survey_libraries();

}  // namespace mantissa::cuda
