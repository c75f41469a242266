#pragma once
// Judges a model by how far its predictions are from a reference's. Its loss alone can improve by luck while
// many of them change.

#include <array>

#include "core/communicator.h"
#include "core/progress.h"
#include "data/batch.h"
#include "models/model_folder.h"

namespace mantissa {

class Divergence {
 public:
  // Adds a batch's targets, and returns the model's cross-entropy on them, which has no gradient.
  Loss add(const Logits& model, const Logits& reference, const Tensor& targets);
  // All ranks must call it.
  void sum_over(const Communicator& ranks);

  // The mean KL divergence from the reference's distribution to the model's, in nats. Throws if it is not
  // finite.
  double kl() const;
  // The share of the targets at which both find the same token likeliest.
  double top1_agreement() const { return sums_[2] / std::max(sums_[1], 1.0); }
  int64_t tokens() const { return static_cast<int64_t>(sums_[1]); }

 private:
  std::array<double, 3> sums_{};
};

// Compares two models in FP32 on windows of text. It holds only one block of either in memory at a time.
Divergence divergence_by_blocks(const ModelFolder& model, const ModelFolder& reference,
                                const Batches& windows, Device device, const Progress& progress);

}  // namespace mantissa
