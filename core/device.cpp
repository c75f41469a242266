#include "core/device.h"

#include <sys/mman.h>

#include "core/allocator.h"

namespace mantissa {
namespace {

class HostPages final : public SegmentSource {
 public:
  std::byte* acquire(int64_t bytes) override {
    void* pages = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (pages == MAP_FAILED) return nullptr;
    madvise(pages, bytes, MADV_HUGEPAGE);  // GEMMs stride across more small pages than a TLB holds
    return static_cast<std::byte*>(pages);
  }

  void release(std::byte* segment, int64_t bytes) override { munmap(segment, bytes); }
};

}  // namespace

Allocator& allocator_of(Device /*device*/) {
  // Never destroyed, because static and thread-local tensors may outlive any other object.
  static auto* const host = new Allocator(*new HostPages);
  return *host;
}

MemoryUse memory_use(Device device) { return allocator_of(device).use(); }

}  // namespace mantissa
