#pragma once

#include <vector>

#include "core/tensor.h"

namespace mantissa {

// Per-channel statistics of one linear layer's inputs X, gathered during calibration.
struct InputStatistics {
  int64_t tokens = 0;
  std::vector<float> amax, mean_magnitude, mean_square;
  Tensor gram;  // XᵀX / tokens, on the device; undefined unless it was requested

  // False if the inputs were all zero, or not finite.
  bool is_usable() const;
  // The mean square of the output that `weights` give on these inputs, summed over the output channels.
  double output_energy(const Tensor& weights) const;
  // Updates the statistics as if each input channel had been divided by its entry in `scales`.
  void divide_by(const std::vector<float>& scales);
  // The channel indices, from the largest mean square to the smallest.
  std::vector<int32_t> channels_by_energy() const;
};

// `gradients` treats the gradients of the layer's outputs as inputs, which they are to backward. Only YAQA
// has them.
struct LayerStatistics {
  InputStatistics inputs{}, gradients{};
};

class InputSums {
 public:
  InputSums(int64_t channels, Device device, bool with_gram);

  // If there are `factors`, each token is multiplied by its own, for every statistic but the amax.
  void add(const Tensor& inputs, const std::vector<float>& factors = {});
  InputStatistics finish();

 private:
  InputStatistics sums_;
  // Horizontal stripes of the symmetric Gram matrix. Each stops at the diagonal, which halves the work.
  std::vector<Tensor> stripes_;
};

}  // namespace mantissa
