#include "autograd/loss.h"

#include <algorithm>

#include "autograd/forward_context.h"
#include "autograd/layer_ops.h"
#include "autograd/node.h"
#include "autograd/ops.h"
#include "autograd/precision_plan.h"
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

// The head's GEMM fused with cross-entropy, in chunks of rows. Backward needs the logits, and they give the
// loss too, so in training they are computed only once, in backward.
class ChunkedHead {
 public:
  ChunkedHead(const Logits& logits, const Tensor& targets)
      : layer_(PrecisionPlan::layer_for(*logits.head)),
        hidden_(logits.hidden.value()),
        targets_(targets.flat()),
        totals_(Tensor::zeros({2}, DType::fp32, hidden_.device())),
        vocabulary_(logits.head->shape()[0]),
        dtype_(autocast_dtype()),
        logits_dtype_(PrecisionPlan::logits_dtype()) {}

  const Tensor& totals() const { return totals_; }

  void finish() {
    if (!finished_) run({}, {});
  }

  Tensor backward(const Tensor& upstream) {
    Tensor at_hidden = kernels::empty_like(hidden_);
    run(upstream, at_hidden);
    hidden_ = {};
    return at_hidden;
  }

 private:
  void run(const Tensor& upstream, const Tensor& at_hidden) {
    const int64_t rows = hidden_.rows();
    const int64_t columns = layer_->padded_outputs();
    const int64_t most_bytes = Logits::chunk_on(hidden_.device()) * size_of(DType::fp32);
    const int64_t most_rows = std::max<int64_t>(most_bytes / size_of(logits_dtype_) / columns, 1);
    // Chunks have nearly equal sizes, and large ones are rounded up to whole GEMM tiles.
    const int64_t chunks = std::max<int64_t>(ceil_div(rows, most_rows), 1);
    const int64_t chunk = round_up(ceil_div(rows, chunks), most_rows >= 1024 ? 128 : 1);
    const Tensor losses = Tensor::empty({rows, 2}, DType::fp32, hidden_.device());
    for (int64_t first = 0; first < rows; first += chunk) {
      const int64_t count = std::min(chunk, rows - first);
      const Tensor logits = Tensor::empty({count, columns}, logits_dtype_, hidden_.device());
      const kernels::ColumnwiseOperand saved =
          layer_->forward(hidden_.matrix().slice(first, count), nullptr, logits, upstream.defined());
      const kernels::CrossEntropyArguments task{logits,
                                                targets_.slice(first, count),
                                                kIgnoredTarget,
                                                losses.slice(first, count),
                                                {},
                                                upstream,
                                                columns - vocabulary_,
                                                {},
                                                z_loss_};
      upstream.defined() ? layer_->backward(gradient_of(task), saved, at_hidden.matrix().slice(first, count))
                         : kernels::cross_entropy(task);
    }
    totals_.copy_from(kernels::sum(losses, 0));
    current_context().hooks.inspect(totals_, "the result of", {"cross_entropy"});
    finished_ = true;
  }

  // Returns the gradient of the logits, and writes the losses. The gradient overwrites the logits if their
  // dtypes match.
  Incoming gradient_of(kernels::CrossEntropyArguments task) const {
    task.gradient = logits_dtype_ == dtype_ ? task.logits : kernels::empty_like(task.logits, dtype_);
    if (const auto request = layer_->gradient_request(task.logits.shape(), true))
      return kernels::cross_entropy(task, *request);
    kernels::cross_entropy(task);
    return task.gradient;
  }

  std::shared_ptr<QuantizedLinear> layer_;
  Tensor hidden_, targets_, totals_;
  int64_t vocabulary_;
  DType dtype_, logits_dtype_;
  float z_loss_ = current_context().z_loss;
  bool finished_ = false;
};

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
  return linear(hidden, *head);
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

Loss cross_entropy(const Logits& logits, const Tensor& targets) {
  check_targets(logits.hidden.shape(), targets);
  require(logits.head != nullptr && logits.head->shape().rank() == 2, "the logits have no head");
  require(logits.head->local_shape() == logits.head->shape(), "the head {} cannot be split over the ranks",
          logits.head->name());
  const auto head = std::make_shared<ChunkedHead>(logits, targets);
  const auto backward = [head](std::span<const Tensor> arrived) {
    return std::vector{head->backward(arrived[0])};
  };
  return {record_many({"head", logits.head}, {entry(head->totals(), 0)}, {logits.hidden}, backward)[0],
          entry(head->totals(), 1), [head] { head->finish(); }};
}

Loss mse(const Var& predictions, const Var& targets) {
  require(predictions.shape() == targets.shape(),
          "mse: predictions of shape {} do not match targets of shape {}", predictions.shape(),
          targets.shape());
  const Var errors = to(predictions, DType::fp32) - targets;
  return {sum(errors * errors), count_of(errors.value().elements(), errors)};
}

}  // namespace mantissa
