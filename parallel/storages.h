#pragma once

// The storage that an engine gives a parameter. All ranks must call these for each parameter, in one order.

#include "parallel/model_shards.h"

namespace mantissa {

// For a trained parameter that this rank holds. The caller must then `refresh` the unit.
void move_into_unit(const std::shared_ptr<ModelShards>& shards, size_t unit, const FlatUnit::Segment& segment,
                    uint64_t seed);
// For a frozen one. Each rank holds its whole tensor-parallel part, except that matrices are sharded under
// `Shard::full`.
void move_into_frozen(const std::shared_ptr<ModelShards>& shards, Parameter& parameter, DType compute,
                      uint64_t seed);
// For a parameter of another stage, or of another rank's expert.
void move_elsewhere(const std::shared_ptr<ModelShards>& shards, Parameter& parameter, uint64_t seed);

}  // namespace mantissa
