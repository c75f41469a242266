#include "kernels/profile.h"

#include <exception>
#include <utility>

#include "core/device_runtime.h"

namespace mantissa::kernels {
namespace {

thread_local KernelCosts* profiled = nullptr;

}  // namespace

Profiling::Profiling(KernelCosts& costs) : outer_(std::exchange(profiled, &costs)) {}

Profiling::~Profiling() { profiled = outer_; }

bool Profiling::is_on() { return profiled != nullptr; }

KernelSpan::KernelSpan(const char* name, Device device, int64_t bytes, double flops)
    : device_(device), costs_(profiled) {
  if (costs_ != nullptr) {
    synchronize(device);
    own_ = &(*costs_)[name];
    *own_ = {own_->calls + 1, own_->seconds, own_->bytes + static_cast<double>(bytes), own_->flops + flops};
    profiled = nullptr;
    start_ = std::chrono::steady_clock::now();
  }
  if (device != Device::cpu) runtime_of(device).open_range(name);
}

KernelSpan::~KernelSpan() noexcept(false) {
  if (device_ != Device::cpu) runtime_of(device_).close_range();
  if (costs_ == nullptr) return;
  profiled = costs_;
  if (std::uncaught_exceptions() == 0) synchronize(device_);
  own_->seconds += std::chrono::duration<double>(std::chrono::steady_clock::now() - start_).count();
}

}  // namespace mantissa::kernels
