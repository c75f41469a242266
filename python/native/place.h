#pragma once

#include <cstdint>
#include <optional>

#include "core/device.h"
#include "core/function_ref.h"

namespace mantissa::python {

// Where a call's kernels run.
struct Place {
  Device device() const { return gpu ? Device::cuda : Device::cpu; }
  // Runs `work` there without the interpreter's lock. Calls from several threads take turns.
  void run(FunctionRef<void()> work) const;

  int threads = 0;  // 0 for the default
  std::optional<int> gpu{};
  void* stream = nullptr;
};

}  // namespace mantissa::python
