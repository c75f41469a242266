#include "parallel/mesh.h"

#include <map>

#include "parallel/launcher.h"
#include "parallel/nccl_communicator.h"

namespace mantissa {

Mesh::Mesh(const World& job, const Layout& layout, Device device)
    : layout(layout),
      world_(device == Device::cuda && under_launcher() ? nccl_world(job.communicator_) : job.communicator_) {
  const int64_t rank = world_->rank(), ranks = world_->size();
  // Axes with the same ranks share a group, because each NCCL communicator takes memory.
  std::map<std::pair<int64_t, int64_t>, std::shared_ptr<const Communicator>> made;
  const auto along = [&](int64_t stride, int64_t size) {
    if (size == 1) return lone_rank();
    std::shared_ptr<const Communicator>& group = made[{stride, size}];
    if (!group)
      group = size == ranks ? world_ : world_->split(static_cast<int>(rank - rank / stride % size * stride));
    return group;
  };
  const int64_t parts = layout.tensor_parallel, middle = layout.gradient_ranks(ranks), stage = parts * middle;
  const int64_t slices = layout.slices(ranks), experts = layout.expert_parallel,
                expert_slices = layout.expert_slices(ranks);
  const auto expert_holders = [&] {
    if (experts == 1) return along(1, stage);
    if (experts == middle) return along(1, parts);
    if (parts == 1) return along(experts, middle / experts);
    return world_->split(static_cast<int>(rank / stage * experts + rank / parts % experts));
  };
  groups_ = {along(1, parts),
             along(parts, layout.context_parallel),
             along(parts, slices),
             along(parts * slices, middle / slices),
             along(parts, experts),
             along(parts * experts, expert_slices),
             along(parts * experts * expert_slices, middle / experts / expert_slices),
             along(stage, layout.pipeline_parallel),
             along(1, stage),
             expert_holders()};
}

Mesh::Seat Mesh::batch_share() const {
  const int sharing = group(MeshAxis::tensor).size() * group(MeshAxis::context).size();
  return {group(MeshAxis::stage).rank() / sharing, group(MeshAxis::stage).size() / sharing};
}

}  // namespace mantissa
