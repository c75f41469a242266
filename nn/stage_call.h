#pragma once

#include "nn/pipelined.h"

namespace mantissa {

// What an engine and `Pipelined::through_layers` tell each other in the forward of one stage.
struct StageCall {
  // Thrown to leave the loss function. It is no `std::exception`, so that handlers of errors let it pass.
  struct Ended {};

  const Pipelined* model;
  size_t first_layer, end_layer, layers;
  // These arrive from the stage before, and are replaced by those for the next.
  std::vector<Var> values{};
  int64_t noisy_ops = 0;  // as in `RandomState`
  bool was_entered = false;

  bool is_last() const { return end_layer == layers; }
};

}  // namespace mantissa
