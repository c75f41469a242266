#pragma once

#include <vector>

#include "core/tensor.h"

namespace mantissa {

// What calibration knows of one linear layer's inputs X, by channel.
struct InputStatistics {
  int64_t tokens = 0;
  std::vector<float> amax, mean_magnitude, mean_square;
  Tensor gram;  // XᵀX / tokens, on the device; undefined unless asked for

  // False if the inputs were all zero, or not finite.
  bool is_usable() const;
  // The mean square, summed over the outputs, of what these weights give.
  double output_energy(const Tensor& weights) const;
  // Becomes that of the inputs divided by `scales`.
  void divide_by(const std::vector<float>& scales);
  // From the largest mean square to the smallest.
  std::vector<int32_t> channels_by_energy() const;
};

class InputSums {
 public:
  InputSums(int64_t channels, Device device, bool with_gram);

  void add(const Tensor& x);
  InputStatistics finish();

 private:
  InputStatistics sums_;
  std::vector<Tensor> stripes_;  // of the Gram matrix, each up to its diagonal, which halves the work
};

}  // namespace mantissa
