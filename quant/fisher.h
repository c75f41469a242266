#pragma once

#include "quant/calibration.h"

namespace mantissa {

// Approximates the Hessian of the model's KL divergence with respect to each linear layer, as the Kronecker
// product of one Gram matrix of its inputs and one of its output gradients (YAQA; Tseng, Sun and De Sa,
// 2025). That Hessian is the Fisher information, so the gradients are for targets drawn from the model
// itself.
//
// It holds the whole model in FP32, and the residual stream before each block that is still to be measured.
class FisherCalibration {
 public:
  // Runs the whole model on the batches.
  FisherCalibration(LanguageModel& model, const Batches& batches, Device device, const Progress& progress);

  // Backpropagates through `block`, which must be the last one not yet measured, and returns the statistics
  // of each of its projections. A token's input counts in proportion to the squared norm of its gradient.
  std::vector<LayerStatistics> measure(DecoderLayer& block, const Progress& progress);

  const std::string& defect() const { return defect_; }

 private:
  std::string defect_;
  std::vector<Calibration> before_blocks_;
  std::vector<Tensor> gradients_;  // for each batch, at the output of the next block to be measured
};

}  // namespace mantissa
