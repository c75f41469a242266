#pragma once

#include <cstddef>
#include <map>
#include <mutex>
#include <set>
#include <utility>

#include "core/device.h"
#include "core/pinned.h"

namespace mantissa {

// Large pieces of one device's memory, straight from the system.
class SegmentSource {
 public:
  virtual ~SegmentSource() = default;
  // Null when the memory cannot be had.
  virtual std::byte* acquire(int64_t bytes) = 0;
  virtual void release(std::byte* segment, int64_t bytes) = 0;
};

// Carves tensors out of segments by best fit and merges freed neighbours, so that a step which repeats
// its requests asks the system for nothing. Its bookkeeping never touches the memory that it hands out.
class Allocator : Pinned {
 public:
  static constexpr int64_t kAlignment = 256;
  // Vector code may read, but never write, this far past the end of any block.
  static constexpr int64_t kReadableSlack = 256;

  explicit Allocator(SegmentSource& source, int64_t segment_bytes = int64_t{64} << 20)
      : source_(source), segment_bytes_(segment_bytes) {}
  ~Allocator() { release_unused_segments(); }

  std::byte* allocate(int64_t bytes);
  void deallocate(std::byte* address);
  MemoryUse use() const;

 private:
  struct Block {
    int64_t bytes;
    std::byte* segment;
    bool free;
  };
  using Blocks = std::map<std::byte*, Block>;

  void grow(int64_t bytes);
  void release_unused_segments();
  bool can_merge_with_next(Blocks::iterator block) const;
  void merge_with_next(Blocks::iterator block);

  SegmentSource& source_;
  int64_t segment_bytes_;
  mutable std::mutex mutex_;
  Blocks blocks_;
  std::set<std::pair<int64_t, std::byte*>> free_by_size_;
  std::map<std::byte*, int64_t> segments_;
  MemoryUse use_;
};

Allocator& allocator_of(Device device);

}  // namespace mantissa
