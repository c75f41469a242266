#include "core/device.h"

#include <sys/mman.h>

#include <cstring>
#include <vector>

#include "core/check.h"
#include "core/device_runtime.h"
#include "core/gpu.h"
#include "core/host_limits.h"
#include "core/tensor.h"
#include "core/text.h"

namespace mantissa {
namespace {

class HostPages final : public SegmentSource {
 public:
  std::byte* acquire(int64_t bytes) override {
    void* pages = mmap(nullptr, bytes + Tensor::kReadableSlack, PROT_READ | PROT_WRITE,
                       MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (pages == MAP_FAILED) return nullptr;
    madvise(pages, bytes, MADV_HUGEPAGE);  // a GEMM touches more small pages than the TLB holds
    return static_cast<std::byte*>(pages);
  }
  void release(std::byte* segment, int64_t bytes) override {
    munmap(segment, bytes + Tensor::kReadableSlack);
  }
};

class HostRuntime final : public DeviceRuntime {
 public:
  Allocator& allocator() override { return allocator_; }
  double available_bytes(int ranks) override {
    return available_memory(ranks) + static_cast<double>(allocator_.idle_bytes());
  }
  void zero(std::byte* address, int64_t bytes) override { std::memset(address, 0, bytes); }
  void copy(std::byte* to, const std::byte* from, int64_t bytes) override { std::memmove(to, from, bytes); }
  void upload(std::byte* to, const std::byte* host, int64_t bytes) override { copy(to, host, bytes); }
  Download download(const std::byte* from, int64_t bytes) override {
    return [kept = std::vector(from, from + bytes)] { return kept.data(); };
  }
  void synchronize() override {}

 private:
  HostPages pages_;
  Allocator allocator_{pages_};
};

}  // namespace

DeviceRuntime& runtime_of(Device device) {
  // Never destroyed, because static and thread-local tensors may outlive any other object.
  static auto* const host = new HostRuntime;
  return device == Device::cpu ? *host : cuda::runtime();
}

MemoryUse memory_use(Device device) { return runtime_of(device).allocator().use(); }

void synchronize(Device device) { runtime_of(device).synchronize(); }

void require_memory(Device device, double bytes, int ranks, std::string_view what, std::string_view remedy) {
  const double available = runtime_of(device).available_bytes(ranks);
  require(bytes <= available, "{} needs about {} of {}memory{}, but {} is available; {}", what,
          describe_bytes(bytes), device == Device::cuda ? "GPU " : "", ranks > 1 ? " per rank" : "",
          describe_bytes(available), remedy);
}

}  // namespace mantissa
