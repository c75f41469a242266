#include "autograd/loss.h"

#include "autograd/chunked_head.h"
#include "autograd/forward_context.h"
#include "autograd/layer_ops.h"
#include "autograd/node.h"
#include "autograd/ops.h"
#include "autograd/parameter_storage.h"
#include "autograd/vocabulary_parallel.h"
#include "kernels/backend.h"
#include "kernels/reduce.h"
#include "kernels/softmax.h"

namespace mantissa {
namespace {

Tensor count_of(int64_t terms, const Var& beside) {
  return Tensor::scalar(static_cast<float>(terms), beside.value().device());
}

Tensor entry(const Tensor& totals, int64_t index) { return totals.slice(index, 1).reshape({}); }

void check_targets(const Shape& inputs, const Tensor& targets) {
  require(targets.defined() && targets.dtype() == DType::int32 && inputs.rank() >= 1 &&
              targets.shape() == inputs.without(-1),
          "cross_entropy: rows of shape {} need one int32 target each, not {} of {}", inputs, targets.shape(),
          targets.dtype());
}

void require_head(const Logits& logits) {
  require(logits.head != nullptr && logits.head->shape().rank() == 2, "the logits have no head");
}

void require_whole_head(const Logits& logits) {
  require(logits.head->local_shape() == logits.head->shape(), "the head {} cannot be split over the ranks",
          logits.head->name());
}

Loss chunked_loss(const Logits& logits, Tensor targets, std::optional<Logits> teacher) {
  require_head(logits);
  if (const TokenShare share = TokenShare::for_model_of(*logits.head, targets.shape()); share.is_split()) {
    const Tensor own = share.own(targets);
    check_targets(logits.hidden.shape(), own);
    if (ParameterStorage::of(*logits.head).split_over() != nullptr && share.sequence != nullptr)
      return loss_by_vocabulary(share, logits, targets, teacher ? &*teacher : nullptr);
    targets = own;
    if (teacher) teacher->hidden = share.own(teacher->hidden.value());
  }
  check_targets(logits.hidden.shape(), targets);
  require_whole_head(logits);
  const auto head = std::make_shared<ChunkedHead>(logits, targets, teacher ? &*teacher : nullptr);
  const auto backward = [head](std::span<const Tensor> arrived) {
    return std::vector{head->backward(arrived[0])};
  };
  return {record_many({"head", logits.head}, {entry(head->totals(), 0)}, {logits.hidden}, backward)[0],
          entry(head->totals(), 1), [head] { head->finish(); }};
}

}  // namespace

Loss::Loss(const Var& mean)
    : Loss(to(mean, DType::fp32) * static_cast<float>(current_context().random.samples),
           count_of(current_context().random.samples, mean)) {}

Loss::Loss(Var sum, Tensor count, std::function<void()> finish)
    : sum_(std::move(sum)), count_(std::move(count)), finish_(std::move(finish)) {
  require(sum_.defined() && sum_.value().elements() == 1, "a loss is one number, not {}; take its mean",
          sum_.shape());
  kernels::require_tensor("a loss's count", count_, DType::fp32, 1);
}

const Var& Loss::sum() const {
  if (finish_) finish_();
  return sum_;
}

const Tensor& Loss::count() const {
  if (finish_) finish_();
  return count_;
}

Var Loss::mean() const { return sum() / where(count() > 0, count(), 1); }

void Loss::backward(Tape& tape, const Tensor& factor) const { tape.backward(sum_, factor); }

Loss operator+(const Loss& loss, const Var& penalty) {
  return {loss.sum() + to(penalty, DType::fp32) * loss.count(), loss.count()};
}

Logits::operator Var() const {
  require(head != nullptr, "the logits have no head");
  require(!TokenShare::for_model_of(*head, {1, 1}).is_split(),
          "under `context_parallel` or `sequence_parallel` no rank has all the logits; give them to "
          "cross_entropy or kl_divergence");
  return capped(linear(hidden, *head), cap);
}

Loss cross_entropy(const Var& logits, const Tensor& targets) {
  check_targets(logits.shape(), targets);
  const Tensor& values = logits.value();
  const Tensor losses = Tensor::empty({values.rows(), 2}, DType::fp32, values.device());
  kernels::cross_entropy({values, targets, kIgnoredTarget, losses});
  const Tensor totals = kernels::sum(losses, 0);
  const auto backward = [values, targets, losses, z_loss = current_context().z_loss](const Tensor& upstream) {
    const Tensor gradient = kernels::empty_like(values);
    kernels::cross_entropy({values, targets, kIgnoredTarget, losses, gradient, upstream, 0, {}, z_loss});
    return std::vector{gradient};
  };
  return {record("cross_entropy", entry(totals, 0), {logits}, backward), entry(totals, 1)};
}

Loss cross_entropy(const Logits& logits, const Tensor& targets) { return chunked_loss(logits, targets, {}); }

Loss kl_divergence(const Logits& student, const Logits& teacher, const Tensor& targets) {
  check_targets(teacher.hidden.shape(), targets);
  require_head(teacher);
  require_whole_head(teacher);
  return chunked_loss(student, targets, teacher);
}

Loss mse(const Var& predictions, const Var& targets) {
  require(predictions.shape() == targets.shape(),
          "mse: predictions of shape {} do not match targets of shape {}", predictions.shape(),
          targets.shape());
  const Var errors = to(predictions, DType::fp32) - targets;
  return {sum(errors * errors), count_of(errors.value().elements(), errors)};
}

}  // namespace mantissa
