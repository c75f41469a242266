#pragma once

#include <functional>
#include <string_view>

#include "core/allocator.h"
#include "core/error.h"
#include "core/function_ref.h"

namespace mantissa {

// Bytes on their way to the host. A call waits for them; they last as long as the function.
using Download = std::function<const std::byte*()>;

// A call queues recorded work again, on the same addresses.
using Replay = std::function<void()>;

// One device's memory. Everything happens in the order of the calls, kernels included, though maybe later.
class DeviceRuntime {
 public:
  virtual ~DeviceRuntime() = default;
  virtual Allocator& allocator() = 0;
  // What each of the machine's `ranks` can still take.
  virtual double available_bytes(int ranks) = 0;
  virtual void zero(std::byte* address, int64_t bytes) = 0;
  virtual void copy(std::byte* to, const std::byte* from, int64_t bytes) = 0;
  // `host` may be changed or freed as soon as this returns.
  virtual void upload(std::byte* to, const std::byte* host, int64_t bytes) = 0;
  virtual Download download(const std::byte* from, int64_t bytes) = 0;
  virtual void synchronize() = 0;
  // Records what `work` queues, and runs none of it. Throws if that waits for the device, uploads more than a
  // number, or is refused.
  virtual Replay record(FunctionRef<void()> /*work*/) { throw Error("only a GPU records its work"); }
  // Names the work between the two calls for the device's profiler.
  virtual void open_range(const char* /*name*/) {}
  virtual void close_range() {}
};

DeviceRuntime& runtime_of(Device device);

// Throws, before anything is allocated, unless each of the machine's `ranks` can take `bytes` more.
void require_memory(Device device, double bytes, int ranks, std::string_view what, std::string_view remedy);

}  // namespace mantissa
