#include "train/first_non_finite.h"

#include <algorithm>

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
  const std::vector<std::string> texts = ranks.host_all_gather(own);
  // Forward comes before any backward, although an earlier stage sees only the gradient that follows from it.
  auto first = std::ranges::find_if(
      texts, [](const std::string& text) { return !text.empty() && !text.starts_with("the gradient"); });
  if (first == texts.end()) first = std::ranges::find_if_not(texts, &std::string::empty);
  if (first == texts.end()) return {};
  return ranks.size() == 1 ? *first : fmt::format("{} on rank {}", *first, first - texts.begin());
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
