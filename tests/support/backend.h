#pragma once

#include "core/device.h"

namespace mantissa::test {

// What this program's tests run on. Each file in tests/backends defines one.
struct Backend {
  Device device;
  const char* programs;  // the folder of `mantissa`, from that of this program
  // What a sum in FP32 may lose, as a share of the largest result, and a sum of packed operands on tensor
  // cores.
  double sum_error = 5e-6;
  double packed_sum_error = 5e-6;
};

extern const Backend kBackend;

inline Device device() { return kBackend.device; }
inline bool on_cuda() { return device() == Device::cuda; }

}  // namespace mantissa::test
