#include "python/native/place.h"

#include <nanobind/nanobind.h>

#include <mutex>

#include "core/gpu.h"
#include "kernels/cpu/team.h"

namespace mantissa::python {

void Place::run(FunctionRef<void()> work) const {
  static std::recursive_mutex turn;  // a quantiser in Python may call `cast`
  const nanobind::gil_scoped_release unlocked;
  const std::scoped_lock lock(turn);
  if (!gpu) return cpu::with_thread_count(threads, [&] { cpu::with_team(work); });
  cuda::use_gpu(*gpu);
  cuda::on_stream(stream, work);
}

}  // namespace mantissa::python
