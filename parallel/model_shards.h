#pragma once

#include <unordered_map>

#include "nn/module.h"
#include "optim/options.h"
#include "parallel/gradient_sums.h"
#include "parallel/weight_gathers.h"

namespace mantissa {

// This rank's share of a model, which provides the storage of all its parameters. The parameters keep it
// alive after their engine is destroyed.
class ModelShards : NonCopyable {
 public:
  // Takes over the values of the parameters, initialising those that have none. All ranks must call it.
  static std::shared_ptr<ModelShards> of(Module& model, const World& world, const Layout& layout,
                                         DType compute, uint64_t seed, Device device,
                                         OptimizerState state = OptimizerState::fp32);

  ModelShards(Module& model, const World& world, const Layout& layout, DType compute, Device device,
              OptimizerState state);

  // False once any trainable parameter has moved to other storage, such as another engine's.
  bool holds_parameters() const;
  void gradient_is_complete(const Parameter& parameter, bool last_pass);
  // Adds this rank's share of the squared gradient norm to `total`. Each gradient counts on only one rank.
  void add_gradient_squares(const Tensor& total) const;
  // Updates the unit's working weights from its masters. Call it after anything but an update writes the
  // masters.
  void round_and_refresh(size_t unit);

  const Mesh mesh;
  std::vector<FlatUnit> units;
  CollectiveOrder collectives;
  WeightGathers weights;
  GradientSums gradients;

 private:
  class ShardedStorage;
  class Frozen;

  std::unordered_map<const Parameter*, size_t> unit_of_;
  size_t storages_ = 0;
};

// The placement of a unit's master weights, optimiser state and summed gradients.
inline Placement placement_of(const FlatUnit& unit) {
  return unit.is_split ? Placement{MeshAxis::shard, MeshAxis::tensor} : Placement{MeshAxis::shard};
}

// Throws unless the layout fits the ranks and the model.
void require_layout_fits(const Layout& layout, int ranks, const Module& model);

}  // namespace mantissa
