#pragma once

#include <array>

#include "core/communicator.h"
#include "parallel/layout.h"
#include "parallel/world.h"

namespace mantissa {

// The more traffic an axis has, the closer its ranks are. So `tensor` ranks are adjacent, and `pipeline`
// ranks are furthest apart. The ranks between those two axes are divided in three ways, each with its closest
// axis first:
//
//   for the batch:    context × shares of the batch
//   for most weights: shard × replica
//   for experts:      expert × expert_shard × expert_replica
enum class MeshAxis : uint8_t {
  tensor,
  context,
  shard,
  replica,
  expert,
  expert_shard,
  expert_replica,
  pipeline,
  stage,           // all axes but `pipeline`
  expert_holders,  // all axes but `pipeline` and `expert`
};
constexpr size_t kMeshAxes = 10;

// The process groups that this rank belongs to.
class Mesh {
 public:
  // This rank's place among some ranks.
  struct Seat {
    int index = 0, count = 1;
  };

  // All ranks must construct the mesh together, with a layout that has been validated.
  Mesh(const World& job, const Layout& layout, Device device);

  const Communicator& world() const { return *world_; }
  const Communicator& group(MeshAxis axis) const { return *groups_[static_cast<size_t>(axis)]; }
  // That group, or null if it is this rank alone.
  const Communicator* others_along(MeshAxis axis) const {
    return group(axis).size() > 1 ? &group(axis) : nullptr;
  }

  // Which share of a batch's samples this rank takes.
  Seat batch_share() const;
  // Whether this rank adds its loss to a sum over the world, so that each term is counted once.
  bool counts_loss() const { return layout.splits_stream() || group(MeshAxis::tensor).rank() == 0; }

  const Layout layout;

 private:
  std::shared_ptr<const Communicator> world_;
  std::array<std::shared_ptr<const Communicator>, kMeshAxes> groups_;
};

}  // namespace mantissa
