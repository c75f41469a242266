#pragma once

#include "core/communicator.h"
#include "parallel/layout.h"
#include "parallel/world.h"

namespace mantissa {

// The groups to which a rank belongs. From the closest neighbours to the furthest, as their traffic falls:
// the parts of a layer, the slices of a part, and the copies of a slice.
struct Mesh {
  // All ranks must make one. The layout must be valid.
  Mesh(const World& job, const Layout& layout, Device device);

  // Which share of a batch this rank works on, and of how many.
  int share() const { return world->rank() / tensor->size(); }
  int shares() const { return world->size() / tensor->size(); }

  std::shared_ptr<const Communicator> world, tensor, shards, replicas;
};

}  // namespace mantissa
