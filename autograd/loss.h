#pragma once

#include <functional>

#include "autograd/parameter.h"
#include "autograd/tape.h"

namespace mantissa {

// A target that adds nothing to a loss or to its count.
constexpr int32_t kIgnoredTarget = -100;

// A loss as the sum of its terms and their count. The division waits for the whole batch, so that the mean
// does not depend on how the batch was split over micro-batches and ranks.
class Loss {
 public:
  // From a scalar that is already a mean over the micro-batch's samples.
  Loss(const Var& mean);
  // `count` is an FP32 scalar. If the sum and count are computed lazily, `finish` must fill in their values.
  Loss(Var sum, Tensor count, std::function<void()> finish = {});

  const Var& sum() const;
  const Tensor& count() const;
  // The sum divided by the count, or zero if there are no terms.
  Var mean() const;

  // Runs backward from the sum times the scalar `factor`. Call it before reading the loss if you can:
  // backward computes a lazy loss on the way, which saves computing the logits twice.
  void backward(Tape& tape, const Tensor& factor) const;

 private:
  Var sum_;
  Tensor count_;
  std::function<void()> finish_;
};

// Adds a scalar, such as a regulariser, to the mean loss.
Loss operator+(const Loss& loss, const Var& penalty);

// A language model's logits, hidden·headᵀ, not yet computed. `cross_entropy` computes them in chunks of rows,
// so that they never all exist at once. Converting to a `Var` computes the whole product.
struct Logits {
  // Roughly how many FP32 logits a chunk holds; it holds twice as many 16-bit ones, and always at least one
  // row. A GPU's chunks are larger, because it needs thousands of rows to be busy.
  static constexpr int64_t chunk_on(Device device) { return int64_t{1} << (device == Device::cpu ? 24 : 28); }

  Var hidden;
  Parameter* head = nullptr;
  float cap = 0;  // unless it is 0, each product x becomes cap × tanh(x / cap)

  operator Var() const;
};

// `targets` is int32, and has the shape of the logits without their last axis.
Loss cross_entropy(const Var& logits, const Tensor& targets);
Loss cross_entropy(const Logits& logits, const Tensor& targets);

// The KL divergence from the teacher's distribution to the student's, at each position whose target is not
// ignored. Both heads run in chunks of rows, the teacher's in the dtype of its hidden state. The teacher gets
// no gradient.
Loss kl_divergence(const Logits& student, const Logits& teacher, const Tensor& targets);

// The mean squared error, in FP32.
Loss mse(const Var& predictions, const Var& targets);

}  // namespace mantissa
