#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "core/dtype.h"

namespace mantissa {

// ZeRO's stages. Each divides what it names over the ranks, and all that the ones before it do: the masters
// and moments, the gradients, and the weights.
enum class Shard : uint8_t { none, optimizer, gradients, full };

Shard shard_named(std::string_view name);
std::string_view name_of(Shard shard);

// How training is spread over the ranks. In FP32 it changes results by rounding only.
struct Layout {
  Shard shard = Shard::none;
  // The shares of the batch over which the model is sharded once; further groups hold copies. 0 for all of
  // them.
  int64_t shard_group = 0;
  // This many neighbouring ranks work on one share of the batch, each with a part of every layer that has a
  // `Split`.
  int64_t tensor_parallel = 1;
  // Backward runs each `recomputable` stretch again, instead of keeping its activations.
  bool recompute = false;
  DType gradient_wire = DType::fp32;  // or bf16, which halves the bytes and rounds the sums

  // Throws, with the sizes that would work, unless it fits the ranks and a model whose split layers have a
  // multiple of `heads` heads. That is 0 if they can be cut anywhere.
  void validate(int64_t ranks, int64_t heads) const;

  int64_t batch_shares(int64_t ranks) const { return ranks / tensor_parallel; }
  // Into how many slices the masters are cut.
  int64_t slices(int64_t ranks) const {
    if (shard == Shard::none) return 1;
    return shard_group > 0 ? shard_group : batch_shares(ranks);
  }
};

// In words: "2 copies of the model; everything sharded over 4 ranks".
std::string describe(const Layout& layout, int64_t ranks);

}  // namespace mantissa
