#include "core/allocator.h"

#include <algorithm>

#include "core/check.h"
#include "core/host_device.h"
#include "core/philox.h"
#include "core/text.h"

namespace mantissa {

std::string SegmentSource::shortage(const std::string& request) const {
  return message("out of memory: {}; use a smaller model or `micro_batch`", request);
}

std::byte* Allocator::allocate(int64_t bytes) {
  bytes = round_up(std::max<int64_t>(bytes, 1), keeps_ == Keeps::nothing ? 1 : kAlignment);
  const std::scoped_lock lock(mutex_);
  if (free_by_size_.empty() || free_by_size_.rbegin()->first < bytes) grow(bytes);

  const auto best = free_by_size_.lower_bound({bytes, nullptr});
  std::byte* address = best->second;
  free_by_size_.erase(best);
  Block& block = blocks_.at(address);
  if (const int64_t rest = block.bytes - bytes; rest > 0) {
    blocks_[address + bytes] = {rest, block.segment, true};
    free_by_size_.emplace(rest, address + bytes);
  }
  block = {bytes, block.segment, false, new_mark()};
  fingerprint_ ^= block.mark;
  use_.bytes += bytes;
  use_.peak_bytes = std::max(use_.peak_bytes, use_.bytes);
  return address;
}

void Allocator::deallocate(std::byte* address) {
  const std::scoped_lock lock(mutex_);
  const auto block = blocks_.find(address);
  use_.bytes -= block->second.bytes;
  block->second.free = true;
  fingerprint_ ^= block->second.mark;
  free_by_size_.emplace(block->second.bytes, address);
  if (can_merge_with_next(block)) merge_with_next(block);
  if (block != blocks_.begin() && can_merge_with_next(std::prev(block))) merge_with_next(std::prev(block));
  if (keeps_ == Keeps::nothing) release_unused_segments();
}

bool Allocator::holds(const std::byte* address) const {
  const std::scoped_lock lock(mutex_);
  const auto after = segments_.upper_bound(address);
  return after != segments_.begin() && address < std::prev(after)->first + std::prev(after)->second;
}

MemoryUse Allocator::use() const {
  const std::scoped_lock lock(mutex_);
  return use_;
}

void Allocator::forget_peak() {
  const std::scoped_lock lock(mutex_);
  use_.peak_bytes = use_.bytes;
}

int64_t Allocator::idle_bytes() const {
  const std::scoped_lock lock(mutex_);
  int64_t idle = 0;
  for (const auto& [bytes, address] : free_by_size_) idle += bytes;
  return idle;
}

uint64_t Allocator::fingerprint() const {
  const std::scoped_lock lock(mutex_);
  return fingerprint_;
}

uint64_t Allocator::new_mark() { return RandomStream{}.bits64(++marks_); }

void Allocator::grow(int64_t bytes) {
  if (keeps_ == Keeps::until_growth) release_unused_segments();  // they are all too small for this request
  const int64_t size = std::max(bytes, segment_bytes_);
  std::byte* segment = source_.acquire(size);
  if (segment == nullptr) {
    release_unused_segments();
    segment = source_.acquire(size);
  }
  if (segment == nullptr) {
    throw Error(source_.shortage(fmt::format("asked for {} with {} in use",
                                             describe_bytes(static_cast<double>(bytes)),
                                             describe_bytes(static_cast<double>(use_.bytes)))));
  }
  segments_[segment] = size;
  blocks_[segment] = {size, segment, true};
  free_by_size_.emplace(size, segment);
  ++use_.segments;
}

void Allocator::release_unused_segments() {
  std::erase_if(segments_, [this](const auto& entry) {
    const auto [segment, size] = entry;
    if (!free_by_size_.contains({size, segment})) return false;
    source_.release(segment, size);
    fingerprint_ ^= new_mark();
    free_by_size_.erase({size, segment});
    blocks_.erase(segment);
    return true;
  });
}

bool Allocator::can_merge_with_next(Blocks::iterator block) const {
  const auto next = std::next(block);
  return next != blocks_.end() && block->second.free && next->second.free &&
         block->second.segment == next->second.segment;
}

void Allocator::merge_with_next(Blocks::iterator block) {
  const auto next = std::next(block);
  free_by_size_.erase({block->second.bytes, block->first});
  free_by_size_.erase({next->second.bytes, next->first});
  block->second.bytes += next->second.bytes;
  blocks_.erase(next);
  free_by_size_.emplace(block->second.bytes, block->first);
}

}  // namespace mantissa
