// What the rest of the program knows of the CUDA backend. A build without it has the same functions.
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
  int64_t shared_bytes = 0;  // the most that one block can have
};

struct Survey {
  std::vector<Gpu> gpus;
  std::string problem;  // why there are none
  std::string driver;   // the CUDA version that it supports, if there is one
  std::string runtime;  // the one that we were built with, if any
};

// Starts no GPU and loads none of the libraries.
const Survey& survey();

// Picks the process's GPU from the survey's. Without this, the first use of one takes GPU 0.
void use_gpu(int index);
const Gpu& gpu();
DeviceRuntime& runtime();

struct LibraryReport {
  std::string name;
  std::string version, path;
  std::string problem;  // empty if it can be used
};

// Loads cuBLASLt, cuDNN and NCCL, which needs no GPU.
std::vector<LibraryReport> survey_libraries();

}  // namespace mantissa::cuda
