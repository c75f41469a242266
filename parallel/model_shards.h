#pragma once

#include <unordered_map>

#include "models/transformer_config.h"
#include "nn/module.h"
#include "optim/options.h"
#include "parallel/gradient_sums.h"
#include "parallel/stages.h"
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
  void gradient_is_complete(const Parameter& parameter, int64_t stage, bool last_pass);
  // Adds this rank's share of the squared gradient norm to `total`. Each gradient counts on only one rank.
  void add_gradient_squares(const Tensor& total) const;
  // Updates the unit's working weights from its masters. Call it after anything but an update writes the
  // masters.
  void round_and_refresh(size_t unit);

  // Whether this rank holds any of the parameter.
  bool holds(const Parameter& parameter) const;
  Holders holders_of(const Parameter& parameter) const;
  // Runs `gather` where the parameter is held, and returns its result on all ranks. All must call it.
  Tensor from_holders(const Parameter& parameter, FunctionRef<Tensor()> gather) const;

  const Device device;
  const Mesh mesh;
  const Stages stages;
  std::vector<FlatUnit> units;
  CollectiveOrder collectives;
  WeightGathers weights;
  GradientSums gradients;

 private:
  friend class ShardedStorage;

  // The expert-parallel rank that holds the parameter; unset if all do.
  std::optional<int> expert_rank_of(const Parameter& parameter) const;
  std::vector<FlatUnit> units_of(const Module& model, DType compute, OptimizerState state) const;

  std::unordered_map<const Parameter*, size_t> unit_of_;
  size_t storages_ = 0;
};

Layout::Model sizes_of(const TransformerConfig& config);

// Throws unless the layout fits the ranks and the model.
void require_layout_fits(const Layout& layout, int ranks, Module& model);

}  // namespace mantissa
