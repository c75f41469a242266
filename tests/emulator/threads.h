// A kernel's threads, as fibres. A warp runs as far as it can before the next one starts, so only a barrier
// keeps warps in step. The order of blocks, warps and lanes reverses with each launch of a kernel.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <functional>

namespace mantissa::emulator {

constexpr unsigned kLanes = 32;
// As a float of any width, or a scale, this is NaN. As an index it is out of range.
constexpr int kPoison = 0xFF;

struct Launch {
  const void* kernel;
  unsigned blocks, threads;
  size_t shared_bytes;
  std::function<void()> body;
};

void run_grid(const Launch& launch);

struct Axis {
  unsigned x;
};

struct Running {
  Axis thread, block, threads, blocks;
  uint64_t blocks_so_far;  // in the whole process
  float* shared_floats;
  bool active;
};

extern Running running;

struct Site {
  const char* file;
  int line;
};

void wait_at_barrier(Site site);
// Waits for the whole warp, and returns every lane's word.
const std::array<uint32_t, kLanes>& exchange(unsigned mask, uint32_t word, Site site);

}  // namespace mantissa::emulator
