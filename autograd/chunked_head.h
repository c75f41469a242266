#pragma once

#include "autograd/loss.h"
#include "autograd/quantized_linear.h"
#include "kernels/softmax.h"

namespace mantissa {

// Applies `Logits::cap` to products of the head.
Var capped(const Var& products, float cap);

// A teacher's head, which runs in the dtype of its hidden state.
class TeacherHead {
 public:
  // Throws unless it has that many classes.
  TeacherHead(const Logits& logits, int64_t vocabulary);

  // FP32 logits for some rows.
  Tensor logits(int64_t first, int64_t count) const;

 private:
  std::shared_ptr<QuantizedLinear> layer_;
  Tensor hidden_;
  int64_t vocabulary_;
  float cap_;
};

// For a rank that has no tokens, but whose peers need it in the head's collectives. It runs a row of zeros,
// which adds nothing to the gradient.
void run_on_no_rows(QuantizedLinear& layer, const Parameter& head, const Tensor& hidden, bool with_backward);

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
  void run(const Tensor& upstream, const Tensor& at_hidden);
  Incoming score(kernels::CrossEntropyArguments task, int64_t first) const;

  const Parameter& head_;
  std::shared_ptr<QuantizedLinear> layer_;
  std::optional<TeacherHead> teacher_;
  Tensor hidden_, targets_, totals_;
  int64_t vocabulary_;
  DType dtype_, logits_dtype_;
  float cap_, z_loss_;
  bool finished_ = false;
};

}  // namespace mantissa
