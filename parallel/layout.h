#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "core/dtype.h"

namespace mantissa {

// ZeRO's stages. `optimizer` shards the master weights and moments, `gradients` also shards the gradients,
// and `full` also shards the weights.
enum class Shard : uint8_t { none, optimizer, gradients, full };

Shard shard_named(std::string_view name);
std::string_view name_of(Shard shard);

// How training is spread over the ranks. In FP32 it changes results by rounding only.
struct Layout {
  Shard shard = Shard::none;
  // How many data- and context-parallel ranks share one sharded copy of the model. Each further group of that
  // size holds a replica. 0 means all those ranks.
  int64_t shard_group = 0;
  // This many neighbouring ranks work on the same share of the batch, and each holds a part of every layer
  // that has a `Split`.
  int64_t tensor_parallel = 1;
  // Activation checkpointing: backward reruns each `recomputable` section instead of keeping its activations.
  bool recompute = false;
  DType gradient_wire = DType::fp32;  // or bf16, which halves the traffic but rounds the sums
  // This many ranks each hold a stage: consecutive layers of a `Pipelined` model.
  int64_t pipeline_parallel = 1;
  // Each of those ranks holds this many shorter stages, which interleave and so leave it idle for less time.
  int64_t virtual_stages = 1;
  // The tensor-parallel ranks of a `LanguageModel` also split its residual stream by token, and its
  // embedding, head and loss by vocabulary.
  bool sequence_parallel = false;
  // This many ranks share each sequence of a `LanguageModel`, and trade tokens for heads around attention.
  int64_t context_parallel = 1;
  // This many ranks, each with tokens of its own, share a layer's experts.
  int64_t expert_parallel = 1;

  // The sizes of a model that its layout must divide.
  struct Model {
    int64_t key_heads = 0;    // every split layer has a multiple of these; 0 if it can be cut anywhere
    int64_t query_heads = 0;  // 0 unless it is a `LanguageModel`
    int64_t layers = 0;       // the most stages that it can be cut into; 0 unless it is `Pipelined`
    int64_t experts = 0;      // every layer of experts has a multiple of these
  };

  // Both throw, listing the sizes that would work, unless the layout fits `ranks` and the model.
  void validate_for(int64_t ranks, const Model& model) const;
  void validate(int64_t ranks, int64_t heads) const { validate_for(ranks, {heads}); }

  // How many ranks hold the same part of a layer, and sum its gradient.
  int64_t gradient_ranks(int64_t ranks) const { return ranks / tensor_parallel / pipeline_parallel; }
  // The data-parallel size: how many shares a batch is divided into.
  int64_t batch_shares(int64_t ranks) const { return gradient_ranks(ranks) / context_parallel; }
  // How many slices the master weights are sharded into, and how many those of an expert.
  int64_t slices(int64_t ranks) const {
    if (shard == Shard::none) return 1;
    return shard_group > 0 ? shard_group : gradient_ranks(ranks);
  }
  int64_t expert_slices(int64_t ranks) const;
  int64_t stages() const { return pipeline_parallel > 1 ? pipeline_parallel * virtual_stages : 1; }
  bool splits_stream() const { return sequence_parallel && tensor_parallel > 1; }
  // Whether ranks depend on each other's micro-batches. They then all run the same number of them, and each
  // micro-batch must use the same layers.
  bool runs_in_lockstep() const {
    return splits_stream() || pipeline_parallel > 1 || context_parallel > 1 || expert_parallel > 1;
  }
  // The most samples in a micro-batch of a rank's `share`, if the limit `asked` may be 0 for the default.
  int64_t micro_batch_for(int64_t share, int64_t asked) const;
};

// Describes the layout, as in "2 copies of the model; everything sharded over 4 ranks".
std::string describe(const Layout& layout, int64_t ranks);

}  // namespace mantissa
