// A task takes a few tokens of one sequence, and query heads that share a key head. It decodes each page
// once, a tile of pages at a time, into the L1 cache.

#include "kernels/paged_attention.h"

#include <limits>
#include <vector>

#include "kernels/threads.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/paged_attention.cpp"
#include <hwy/foreach_target.h>

#include "kernels/cpu/math-inl.h"
#include "kernels/cpu/multiply-inl.h"
#include "kernels/cpu/page_decoder-inl.h"

HWY_BEFORE_NAMESPACE();
namespace mantissa::cpu::HWY_NAMESPACE {
namespace {

using kernels::kBlockTokens;
using kernels::kKiviGroup;
using kernels::PagedRow;
using kernels::PagedSpec;

constexpr int64_t kTile = 64;
constexpr int64_t kMostQueries = 48;

struct Task {
  int64_t first_row, rows, first_head, heads;
};

struct Decoders {
  PageDecoder keys, values, recent_keys, recent_values;
};

class TaskAttention {
 public:
  TaskAttention(const PagedSpec& spec, const Decoders& decoders, const Task& task)
      : spec_(spec),
        decoders_(decoders),
        task_(task),
        rows_(spec.rows.data<PagedRow>() + task.first_row, task.rows),
        table_(spec.tables.data<int32_t>() + rows_[0].table),
        key_head_(task.first_head / (spec.heads.queries / spec.heads.keys)),
        size_(spec.heads.size),
        width_(round_up(size_, kLanes)),
        queries_(task.rows * task.heads) {
    for (const PagedRow& row : rows_) {
      first_ = std::min<int64_t>(first_, row.slot_at(row.first_position(spec.window)));
      end_ = std::max<int64_t>(end_, row.slot_at(row.position()) + 1);
    }
    origin_ = first_ / kTile * kTile;
    stride_ = round_up(end_ - origin_, kTile) + kLanes;
  }

  HWY_NOINLINE void run(const Tensor& qkv, const Tensor& out) {
    const auto [queries, scores, tile, mixed, totals, room] =
        scratch(queries_ * width_, queries_ * stride_, kTile * width_, queries_ * width_, queries_,
                std::max(decoders_.keys.room(std::max<int64_t>(size_, kKiviGroup)),
                         decoders_.values.room(kKiviGroup)));
    room_ = room;
    const auto place = [&](const Tensor& tensor, int64_t query) {
      return Values(tensor) + ((task_.first_row + query / task_.heads) * tensor.columns() +
                               (task_.first_head + query % task_.heads) * size_);
    };
    for (int64_t query = 0; query < queries_; ++query) {
      const Values from = place(qkv, query);
      for (int64_t i = 0; i < size_; i += kLanes)
        store(from.load(i) * splat(spec_.scale), queries + query * width_ + i);
    }
    for (int64_t slot = origin_; slot < end_; slot += kTile) {
      read_keys(slot, tile);
      multiply_into<Sums::replace>({queries, width_, 1, tile, kTile, size_}, queries_,
                                   std::min(kTile, end_ - slot), scores + slot - origin_, stride_);
    }
    for (int64_t query = 0; query < queries_; ++query)
      totals[query] = exponentiate(rows_[query / task_.heads], scores + query * stride_);
    std::fill_n(mixed, queries_ * width_, 0.0F);
    for (int64_t slot = origin_; slot < end_; slot += kTile) {
      read_values(slot, tile);
      const int64_t first = std::max(slot, first_);
      multiply_into<Sums::resume>({scores + first - origin_, stride_, 1, tile + (first - slot) * width_,
                                   width_, std::min(slot + kTile, end_) - first},
                                  queries_, width_, mixed, width_);
    }
    for (int64_t query = 0; query < queries_; ++query) {
      const Values to = place(out, query);
      const float* from = mixed + query * width_;
      const Floats factor = splat(1 / totals[query]);
      for_lanes(size_,
                [&](int64_t i, auto count) MANTISSA_INLINE { to.store(i, load(from + i) * factor, count); });
    }
  }

 private:
  // The page that holds a slot, and the one that is read a tile later.
  int64_t page_of(int64_t slot, int64_t block_tokens) const {
    return table_[slot / block_tokens] * spec_.heads.keys + key_head_;
  }
  int64_t page_after(int64_t slot, int64_t block_tokens) const {
    return page_of(slot + kTile < end_ ? slot + kTile : slot, block_tokens);
  }
  int64_t recent_row(int64_t slot) const {
    return (rows_[0].recent_block(static_cast<int32_t>(slot)) * spec_.heads.keys + key_head_) * kKiviGroup;
  }

  template <class Read>
  void for_pages(int64_t tile, const Read& read) const {
    const int64_t step = spec_.is_kivi() ? kKiviGroup : kBlockTokens;
    for (int64_t slot = std::max(tile, first_ / step * step); slot < std::min(tile + kTile, end_);
         slot += step)
      read(slot);
  }

  // Writes [size, kTile].
  void read_keys(int64_t tile, float* out) const {
    for_pages(tile, [&](int64_t slot) {
      float* to = out + (slot - tile);
      if (!spec_.is_kivi()) {
        decoders_.keys.read_transposed(page_of(slot, kBlockTokens) * kBlockTokens, kBlockTokens, 0,
                                       page_after(slot, kBlockTokens) * kBlockTokens, to, kTile, room_);
      } else if (slot < rows_[0].packed_slots(true)) {
        decoders_.keys.read_rows(page_of(slot, kKiviGroup) * size_, size_,
                                 page_after(slot, kKiviGroup) * size_, to, kTile, room_);
      } else {
        for (const int64_t half : {0, kBlockTokens})
          decoders_.recent_keys.read_transposed(recent_row(slot), kKiviGroup, half, recent_row(slot),
                                                to + half, kTile, room_);
      }
    });
  }

  // Writes [kTile, width].
  void read_values(int64_t tile, float* out) const {
    const int64_t rows = spec_.is_kivi() ? kKiviGroup : kBlockTokens;
    for_pages(tile, [&](int64_t slot) {
      float* to = out + (slot - tile) * width_;
      if (spec_.is_kivi() && slot >= rows_[0].packed_slots(false))
        return decoders_.recent_values.read_rows(recent_row(slot), rows, recent_row(slot), to, width_, room_);
      decoders_.values.read_rows(page_of(slot, rows) * rows, rows, page_after(slot, rows) * rows, to, width_,
                                 room_);
    });
  }

  // Replaces a query's scores by unnormalised weights, which are zero for the slots that it does not see.
  // Returns their sum, in which a key's lane follows from its position.
  HWY_NOINLINE float exponentiate(const PagedRow& row, float* scores) const {
    constexpr float kHidden = -std::numeric_limits<float>::infinity();
    const int64_t trunk = row.trunk - origin_, end = round_up(end_ - origin_, kLanes);
    const int32_t first = row.first_position(spec_.window);
    std::fill(scores, scores + (row.slot_at(first) - origin_), kHidden);
    for (int64_t i = std::max<int64_t>(trunk, 0); i < end; ++i) {
      if (i - trunk >= 64 || (row.branch >> (i - trunk) & 1) == 0) scores[i] = kHidden;
    }
    Floats peaks = splat(kHidden), totals = zeros();
    for (int64_t i = 0; i < end; i += kLanes) peaks = hn::Max(peaks, load(scores + i));
    const Floats peak = hn::MaxOfLanes(kFloats, peaks);
    for (int64_t i = 0; i < end; i += kLanes) {
      const Floats weights = decay(load(scores + i) - peak);
      store(weights, scores + i);
      totals = totals + first_lanes(weights, std::clamp<int64_t>(trunk - i, 0, kLanes));
    }
    std::array<float, kLanes> lanes;
    store(totals, lanes.data());
    for (int32_t position = std::max(row.trunk, first); position <= row.position(); ++position)
      lanes[position % kLanes] += scores[row.slot_at(position) - origin_];
    return sum_of(load(lanes.data()));
  }

  const PagedSpec& spec_;
  const Decoders& decoders_;
  const Task& task_;
  std::span<const PagedRow> rows_;
  const int32_t* table_;
  int64_t key_head_, size_, width_, queries_;
  int64_t first_ = INT64_MAX, end_ = 0;  // the slots that any row sees
  int64_t origin_, stride_;  // the slot of the first score, and the floats between two queries' scores
  float* room_ = nullptr;
};

std::vector<Task> tasks_of(const PagedSpec& spec) {
  const PagedRow* rows = spec.rows.data<PagedRow>();
  const int64_t count = spec.rows.rows(), group = spec.heads.queries / spec.heads.keys;
  const int64_t most = std::max<int64_t>(kMostQueries / group, 1);
  // With fewer key heads than threads, it pays to read their pages more than once.
  const int64_t together = ceil_div(group, ceil_div(thread_count(), spec.heads.keys * ceil_div(count, most)));
  std::vector<Task> tasks;
  for (int64_t head = 0, heads = 0; head < spec.heads.queries; head += heads) {
    heads = std::min(together, group - head % group);
    for (int64_t first = 0, last = 0; first < count; first = last) {
      while (last < std::min(first + most, count) && rows[last].table == rows[first].table) ++last;
      tasks.push_back({first, last - first, head, heads});
    }
  }
  return tasks;
}

template <class Unit>
void copy_units(const kernels::TokenCopy& array, const std::byte* from, std::byte* to) {
  const int64_t from_stride = array.from.unit_stride, to_stride = array.to.unit_stride;
  if (from_stride == sizeof(Unit) && to_stride == sizeof(Unit)) {
    std::memmove(to, from, array.units * sizeof(Unit));
    return;
  }
  for (int32_t left = array.units; left > 0; --left, from += from_stride, to += to_stride)
    *reinterpret_cast<Unit*>(to) = *reinterpret_cast<const Unit*>(from);
}

class PagedAttention final : public kernels::PagedAttentionKernels {
 public:
  void attend(const Tensor& qkv, const PagedSpec& spec, const Tensor& out) const override {
    const Decoders decoders{PageDecoder(spec.pages.keys), PageDecoder(spec.pages.values),
                            PageDecoder(spec.recent.keys), PageDecoder(spec.recent.values)};
    const std::vector<Task> tasks = tasks_of(spec);
    parallel_for(std::ssize(tasks),
                 [&](int64_t task) { TaskAttention(spec, decoders, tasks[task]).run(qkv, out); });
  }

  void copy(std::span<const kernels::TokenCopy> arrays, const Tensor& sources,
            const Tensor& targets) const override {
    const int32_t* from = sources.data<int32_t>();
    const int64_t heads = arrays[0].heads;
    parallel_ranges(heads, targets.elements() < kBlockTokens ? heads : 1, [&](int64_t first, int64_t last) {
      for (const kernels::TokenCopy& array : arrays) {
        const auto copy = array.unit_bytes == 4
                              ? copy_units<uint32_t>
                              : (array.unit_bytes == 2 ? copy_units<uint16_t> : copy_units<uint8_t>);
        for (int32_t index = 0; const int32_t target : targets.ints()) {
          for (int64_t head = first; head < last; ++head)
            copy(array, array.from.at(from != nullptr ? from[index] : index, head),
                 array.to.at(target, head));
          ++index;
        }
      }
    });
  }
};

}  // namespace

MANTISSA_IMPLEMENT(PagedAttentionKernels, PagedAttention)

}  // namespace mantissa::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
MANTISSA_DISPATCH(PagedAttentionKernels)
#endif
