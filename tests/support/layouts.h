#pragma once

#include <vector>

#include "tests/support/tiny_training.h"

namespace mantissa::test {

// No rank count divides its vocabulary or its MLP, and it has a key head for each of up to four ranks.
TransformerConfig awkward_model(Architecture arch, int ranks);

// Every stage with every size of shard group and of tensor parallelism that fits the ranks.
std::vector<Layout> every_layout(int ranks);

// Each step's loss and gradient norm, the loss of an evaluation, and then the weights.
struct Trace {
  Doubles losses, norms, weights;

  bool operator==(const Trace&) const = default;
};

// The batches have 7 samples, 1 and 4 in turn, so that some ranks have fewer passes than others, or none.
Trace trace_of(TinyTraining& run, int64_t up_to_step);

}  // namespace mantissa::test
