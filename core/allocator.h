#pragma once

#include <cstddef>
#include <map>
#include <mutex>
#include <set>
#include <string>
#include <utility>

#include "core/device.h"
#include "core/non_copyable.h"

namespace mantissa {

// Supplies an `Allocator` with segments: large pieces of one device's memory, straight from the system.
class SegmentSource {
 public:
  virtual ~SegmentSource() = default;
  // Returns null if the system has too little memory.
  virtual std::byte* acquire(int64_t bytes) = 0;
  virtual void release(std::byte* segment, int64_t bytes) = 0;
  // Builds the out-of-memory message. `request` reads like "asked for 1 GiB with 2 GiB in use".
  virtual std::string shortage(const std::string& request) const;
};

// A caching allocator. It carves tensors out of segments by best fit and merges freed neighbours, so a step
// that repeats its requests asks the system for nothing. Its bookkeeping never touches the memory that it
// hands out.
class Allocator : NonCopyable {
 public:
  static constexpr int64_t kAlignment = 256;

  // How long the allocator keeps a segment that holds no tensor.
  enum class Keeps : uint8_t {
    until_growth,  // released when a larger segment is needed, which keeps resident memory low
    all,           // released only when memory runs out, for sources that are slow to release
    nothing,       // released at once; each tensor gets a segment of exactly its size
  };

  explicit Allocator(SegmentSource& source, Keeps keeps = Keeps::until_growth,
                     int64_t segment_bytes = int64_t{64} << 20)
      : source_(source), keeps_(keeps), segment_bytes_(keeps == Keeps::nothing ? 0 : segment_bytes) {}
  ~Allocator() { release_unused_segments(); }

  std::byte* allocate(int64_t bytes);
  void deallocate(std::byte* address);
  // Whether the address lies in one of this allocator's segments.
  bool holds(const std::byte* address) const;
  MemoryUse use() const;
  // Resets the peak to the bytes that are in use.
  void forget_peak();
  // The bytes that are cached in segments but belong to no tensor.
  int64_t idle_bytes() const;
  // A hash of the live allocations. Two calls agree if exactly the same allocations are live at both, and no
  // segment was released in between.
  uint64_t fingerprint() const;

 private:
  struct Block {
    int64_t bytes;
    std::byte* segment;
    bool free;
    uint64_t mark = 0;  // a random value, XORed into the fingerprint while the block is allocated
  };
  using Blocks = std::map<std::byte*, Block>;

  uint64_t new_mark();
  void grow(int64_t bytes);
  void release_unused_segments();
  bool can_merge_with_next(Blocks::iterator block) const;
  void merge_with_next(Blocks::iterator block);

  SegmentSource& source_;
  Keeps keeps_;
  int64_t segment_bytes_;
  mutable std::mutex mutex_;
  Blocks blocks_;
  std::set<std::pair<int64_t, std::byte*>> free_by_size_;
  std::map<std::byte*, int64_t, std::less<>> segments_;
  MemoryUse use_;
  uint64_t marks_ = 0, fingerprint_ = 0;
};

}  // namespace mantissa
