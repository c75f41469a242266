#pragma once

#include "autograd/loss.h"
#include "autograd/quantized_linear.h"
#include "kernels/softmax.h"

namespace mantissa {

// Applies `Logits::cap` to products of the head.
Var capped(const Var& products, float cap);

// The head's GEMM fused with the loss, in chunks of rows. Backward needs the logits, and they give the loss
// too, so in training they are computed only once, in backward. The loss is the cross-entropy or, with a
// `teacher`, the divergence from that.
class ChunkedHead {
 public:
  ChunkedHead(const Logits& logits, const Tensor& targets, const Logits* teacher = nullptr);

  // The loss's sum and count or, with a teacher, the sum of each `kernels::DivergenceColumn`. They are valid
  // after `finish` or `backward`.
  const Tensor& totals() const { return totals_; }
  void finish();
  // Returns the gradient of the hidden state.
  Tensor backward(const Tensor& upstream);

 private:
  struct Teacher {
    // FP32 logits for some rows.
    Tensor logits(int64_t first, int64_t count) const;

    std::shared_ptr<QuantizedLinear> layer;
    Tensor hidden;
    int64_t vocabulary;
    float cap;
  };

  void run(const Tensor& upstream, const Tensor& at_hidden);
  Incoming score(kernels::CrossEntropyArguments task, int64_t first) const;

  std::shared_ptr<QuantizedLinear> layer_;
  std::optional<Teacher> teacher_;
  Tensor hidden_, targets_, totals_;
  int64_t vocabulary_;
  DType dtype_, logits_dtype_;
  float cap_, z_loss_;
  bool finished_ = false;
};

}  // namespace mantissa
