#pragma once

#include <cstdint>

namespace mantissa {

// Where a tensor's memory lives and its kernels run.
enum class Device : uint8_t { cpu };

struct MemoryUse {
  int64_t bytes = 0;       // held by live tensors, workspaces included
  int64_t peak_bytes = 0;  // the most that `bytes` has been
  int64_t segments = 0;    // requests made to the system so far; steady steps add none
};

MemoryUse memory_use(Device device = Device::cpu);

}  // namespace mantissa
