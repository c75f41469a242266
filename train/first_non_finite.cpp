#include "train/first_non_finite.h"

#include "autograd/forward_context.h"
#include "core/check.h"

namespace mantissa {
namespace {

std::string first_in(const ModelShards& shards, FunctionRef<Tensor(const FlatUnit&)> slice_of,
                     bool names_dtype) {
  for (const FlatUnit& unit : shards.units) {
    const Tensor slice = slice_of(unit);
    for (const FlatUnit::Segment& segment : unit.segments) {
      if (unit.overlap(segment).count == 0 || !slice.defined() || all_finite(unit.part_of(slice, segment)))
        continue;
      return segment.parameter->name() + (names_dtype ? fmt::format(" in {}", slice.dtype()) : "");
    }
  }
  return {};
}

}  // namespace

std::string first_non_finite_among(const Communicator& ranks, const std::string& own) {
  for (int rank = 0; const std::string& text : ranks.host_all_gather(own)) {
    if (!text.empty()) return ranks.size() == 1 ? text : fmt::format("{} on rank {}", text, rank);
    ++rank;
  }
  return {};
}

std::string non_finite_weight(const ModelShards& shards) {
  const std::string master = first_in(
      shards, [](const FlatUnit& unit) { return unit.masters.values(); }, false);
  return first_non_finite_among(shards.mesh.world(),
                                master.empty()
                                    ? first_in(
                                          shards, [](const FlatUnit& unit) { return unit.rounded; }, true)
                                    : master);
}

std::string non_finite_gradient(const ModelShards& shards) {
  const std::string name = first_in(
      shards, [](const FlatUnit& unit) { return unit.gradients; }, false);
  return first_non_finite_among(shards.mesh.world(), name.empty() ? name : "the gradient of " + name);
}

}  // namespace mantissa
