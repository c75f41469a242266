#pragma once

// The measures of a probe that do not depend on how the model is run.

#include "analysis/probe.h"
#include "autograd/precision_plan.h"

namespace mantissa::analysis {

// `rounded` is divided by `scale` first.
Agreement agreement_of(const Tensor& rounded, const Tensor& exact, float scale = 1);
void add(Agreement& total, const Agreement& more);

// A precision that keeps the rounding of one of the three GEMMs, and is FP32 everywhere else.
Precision with_only(Precision precision, size_t gemm);

// A linear layer's input and output gradient in an FP32 pass, as matrices, with its three exact products.
class ExactLayer {
 public:
  ExactLayer(Parameter& weight, Tensor input, Tensor gradient);

  // Adds what the layer's recipe in `plan` does to its products, and to the loss. The gradient is that of a
  // mean loss over `samples`. `terms` is the count in that mean, times the batch's share of all batches.
  void measure(const PrecisionPlan& plan, int64_t samples, double terms, LayerProbe& layer) const;

 private:
  Parameter& weight_;
  Tensor input_, gradient_;
  std::array<Tensor, kGemmNames.size()> products_;
};

}  // namespace mantissa::analysis
