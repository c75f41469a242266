#pragma once

// Converts between a `PackedWeight` and the tensors that compressed-tensors stores for the weight's modules.

#include "models/hf/packing_config.h"

namespace mantissa {

// Returns the tensors to write for `weight`, which must be on the CPU.
std::vector<TensorToWrite> tensors_of(const PackedWeight& weight, const std::vector<StoredModule>& modules);

// Checks the tensors' names, types and shapes at once, and returns a function that reads the weight later.
PackedSource claim_packed(const LayerPacking& packing, const StoredMatrix& module, Unclaimed& unclaimed);

}  // namespace mantissa
