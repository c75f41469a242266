#pragma once

#include <functional>
#include <vector>

#include "nn/module.h"

namespace mantissa {

// A model whose forward is a chain of layers, which `pipeline_parallel` can deal to stages. Derive from this
// as well as from `Module`, and run the layers with `through_layers`.
class Pipelined {
 public:
  struct Layer {
    // Whose parameters the layer reads. If two stages list a module, both hold it and their gradients are
    // summed. The last stage also holds the parameters that no layer lists.
    std::vector<Module*> modules;
    double cost = 0;  // in any unit that all layers share; by default the number of those parameters
  };

  // The most values that pass from one layer to the next.
  static constexpr size_t kMostValues = 8;
  using RunLayer = std::function<std::vector<Var>(size_t layer, std::vector<Var> values)>;

  virtual ~Pipelined() = default;

  virtual std::vector<Layer> pipeline_layers() = 0;

 protected:
  // Passes `values` through `count` layers, each by calling `run`, and returns what the last one returns.
  //
  // In a pipeline, every stage calls the loss function, and this runs only that stage's layers. On all stages
  // but the last it does not return: it ends the loss function with an exception that the engine catches. So
  // the loss function must call the model exactly once, and let that exception pass.
  std::vector<Var> through_layers(size_t count, std::vector<Var> values, const RunLayer& run) const;
  // Whether that layer's results go to another rank.
  bool ends_stage(size_t layer) const;
};

}  // namespace mantissa
