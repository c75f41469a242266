#pragma once

#include <span>
#include <unordered_map>

#include "nn/pipelined.h"
#include "parallel/layout.h"

namespace mantissa {

// Cuts layers with these costs into `stages` runs of at least one layer, so that the costliest run is as
// cheap as it can be and the others are about even. Returns each stage's first layer, and then the number of
// layers.
std::vector<size_t> cut_by_cost(std::span<const double> costs, size_t stages);

// Which layers and parameters each stage of a pipeline holds. Stage s is on the pipeline's rank s modulo its
// size. Without a pipeline, one stage holds everything.
class Stages {
 public:
  Stages(Module& model, const Layout& layout);

  // Null unless there are several stages.
  const Pipelined* model() const { return model_; }
  size_t first_layer(int64_t stage) const { return starts_[stage]; }
  size_t layers() const { return starts_.back(); }

  // The pipeline's ranks that hold the parameter, in rising order.
  std::vector<int> ranks_of(const Parameter& parameter) const;
  // Whether no earlier stage on the same rank reads the parameter. Backward reaches that stage last.
  bool is_first_reader(const Parameter& parameter, int64_t stage) const;

 private:
  const Pipelined* model_ = nullptr;
  int64_t ranks_;
  std::vector<size_t> starts_;
  std::unordered_map<const Parameter*, std::vector<int64_t>> readers_;
};

}  // namespace mantissa
