#include "optim/flat_unit.h"

#include <algorithm>

#include "autograd/parameter_storage.h"
#include "kernels/backend.h"
#include "kernels/optimizer.h"

namespace mantissa {
namespace {

using Segment = FlatUnit::Segment;
using Segments = std::vector<Segment>;

constexpr int64_t kGranule = kernels::AdamWBuffers::kGranule;
constexpr int64_t kLongestSmallVector = int64_t{1} << 18;

// Tensor-core GEMMs are several times slower when a row is not a whole number of vectors, as with GPT-2's
// 50,257 logits. So on a GPU, a matrix that may be the output head is padded with rows of zeros.
int64_t spare_rows(const Parameter& parameter, const UnitOptions& options) {
  const Shape& shape = parameter.shape();
  const bool may_be_head = shape.rank() == 2 && shape[0] > 8 &&
                           !is_split(parameter, options.splits_vocabulary) && !parameter.is_router() &&
                           parameter.coverage() == Parameter::Coverage::fallback;
  return options.device == Device::cuda && may_be_head
             ? round_up(shape[0], shape[0] < 1024 ? 8 : 64) - shape[0]
             : 0;
}

Segment segment_of(Parameter& parameter, const UnitOptions& options) {
  const bool splits = is_split(parameter, options.splits_vocabulary);
  const int rank = splits ? options.holders.tensor->rank() : 0,
            ranks = splits ? options.holders.tensor->size() : 1;
  const Shape shape = local_shape(parameter, rank, ranks);
  const int64_t spare = spare_rows(parameter, options);
  return {&parameter, shape, Part::of(parameter, rank, ranks),
          spare,      0,     round_up(shape.elements() + (spare > 0 ? spare * shape[1] : 0), kGranule)};
}

// Groups unsharded parameters into all-reduce buckets, starting from the last parameter, as backward does. A
// bucket is large enough to saturate the link, and small enough that the final all-reduce is short. On a CPU
// one bucket is best, because MPI's all-reduce blocks the processor that computes.
std::vector<FlatUnit> buckets(const Segments& all, Device device) {
  int64_t total = 0;
  for (const Segment& segment : all) total += segment.length;
  const int64_t enough = device == Device::cpu ? total : std::min(total / 8, int64_t{1} << 24);
  std::vector<FlatUnit> units;
  int64_t length = 0;
  for (auto end = all.end(), first = end; first != all.begin();) {
    length += (--first)->length;
    // Close the bucket before a large parameter, so that the small ones need not wait for its gradient.
    if (first != all.begin() && length < enough && (first - 1)->length <= enough) continue;
    units.push_back({.segments = {first, end}});
    end = first;
    length = 0;
  }
  std::ranges::reverse(units);
  return units;
}

// For sharded or tensor-parallel layouts. Each matrix gets its own unit, since it is large enough for a
// collective and we cannot know which parameters are used together. Small vectors share units.
std::vector<FlatUnit> one_for_each_matrix(const Segments& all, const UnitOptions& options) {
  std::vector<FlatUnit> units{{.is_small = true}, {.is_split = true, .is_small = true}};
  for (const Segment& segment : all) {
    const Shape& shape = segment.parameter->shape();
    const bool splits =
        options.holders.tensor->size() > 1 && is_split(*segment.parameter, options.splits_vocabulary);
    if (shape.rank() < 2 && shape.elements() <= kLongestSmallVector) {
      units[splits ? 1 : 0].segments.push_back(segment);
    } else {
      units.push_back({.segments = {segment}, .is_split = splits});
    }
  }
  std::erase_if(units, [](const FlatUnit& unit) { return unit.segments.empty(); });
  return units;
}

void allocate(FlatUnit& unit, const UnitOptions& options) {
  for (Segment& segment : unit.segments) {
    segment.first = unit.length;
    unit.length += segment.length;
  }
  unit.holders = options.holders;
  const Communicator& shards = *unit.holders.shards;
  unit.length = round_up(unit.length, kGranule * shards.size());
  const int64_t slice = unit.length / shards.size();
  unit.slice_first = slice * shards.rank();
  const bool has_matrix =
      std::ranges::any_of(unit.segments, [](const Segment& s) { return s.shape.rank() >= 2; });
  const DType dtype = has_matrix ? options.compute : DType::fp32;
  if (options.keeps_weights || unit.is_small || unit.segments[0].parameter == options.always_kept)
    unit.kept = flat_zeros(unit.length, dtype, options.device);
  const Tensor working = unit.kept.defined() ? unit.kept.slice(unit.slice_first, slice)
                                             : flat_zeros(slice, dtype, options.device);
  if (dtype == DType::fp32) {
    unit.masters = FlatArray(working);
    return;
  }
  unit.rounded = working;
  unit.masters = options.lean ? FlatArray::lean_weights(working)
                              : FlatArray(flat_zeros(slice, DType::fp32, options.device));
}

}  // namespace

std::vector<FlatUnit> cut_into_units(const std::vector<Parameter*>& parameters, const UnitOptions& options) {
  Segments all;
  for (Parameter* parameter : parameters) {
    if (!parameter->is_frozen()) all.push_back(segment_of(*parameter, options));
  }
  if (all.empty()) return {};
  // Ops read biases and gains in FP32, so lean matrices cannot share a unit with them.
  std::vector<FlatUnit> units =
      options.holders.shards->size() == 1 && options.holders.tensor->size() == 1 && !options.lean
          ? buckets(all, options.device)
          : one_for_each_matrix(all, options);
  for (FlatUnit& unit : units) allocate(unit, options);
  return units;
}

FlatUnit::Overlap FlatUnit::overlap(const Segment& segment) const {
  const int64_t first = std::max(segment.first, slice_first);
  const int64_t end = std::min(segment.first + segment.shape.elements(), slice_first + masters.elements());
  return end > first ? Overlap{first - segment.first, first - slice_first, end - first} : Overlap{0, 0, 0};
}

Tensor FlatUnit::part_of(const Tensor& slice, const Segment& segment) const {
  const Overlap own = overlap(segment);
  return slice.slice(own.in_slice, own.count);
}

FlatArray FlatUnit::masters_of(const Segment& segment) const {
  const Overlap own = overlap(segment);
  return masters.slice(own.in_slice, own.count);
}

Tensor FlatUnit::gather(const Tensor& own, const Segment& segment) const {
  const Communicator& shards = *holders.shards;
  if (shards.size() == 1) return own.reshape(segment.shape);
  const Tensor whole = Tensor::empty({length}, own.dtype(), own.device());
  shards.own_slice(whole).zero();
  part_of(shards.own_slice(whole), segment).copy_from(own);
  shards.all_gather(whole);
  return leading(whole.slice(segment.first, segment.length), segment.shape);
}

Tensor FlatUnit::overlap_of(const Tensor& part, const Segment& segment) const {
  const Overlap own = overlap(segment);
  return part.flat().slice(own.in_segment, own.count);
}

void FlatUnit::fill(const Tensor& target, const Segment& segment, const Initializer& values,
                    const RandomStream& stream) const {
  const Overlap own = overlap(segment);
  if (own.count == 0) return;
  const int64_t first = segment.part.whole_index(own.in_segment);
  const int64_t covered = segment.part.whole_index(own.in_segment + own.count - 1) + 1 - first;
  if (covered == own.count) return initialize(target, values, {stream, first});
  // Generate the whole range in one call, including other ranks' elements, and then compact it. An
  // initialiser may read a whole tensor on every call.
  const Tensor with_gaps = Tensor::empty({covered});
  values(with_gaps, {stream, first});
  segment.part.for_each_run(own.in_segment, own.count, [&](int64_t local, int64_t whole, int64_t count) {
    with_gaps.slice(local - own.in_segment, count).copy_from(with_gaps.slice(whole - first, count));
  });
  target.copy_from(with_gaps.slice(0, own.count));
}

}  // namespace mantissa
