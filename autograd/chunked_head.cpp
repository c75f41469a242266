#include "autograd/chunked_head.h"

#include <algorithm>

#include "autograd/forward_context.h"
#include "autograd/node.h"
#include "autograd/ops.h"
#include "autograd/parameter_storage.h"
#include "autograd/precision_plan.h"
#include "kernels/backend.h"
#include "kernels/reduce.h"

namespace mantissa {

Var capped(const Var& products, float cap) {
  return cap == 0 ? products : tanh(to(products, DType::fp32) / cap) * cap;
}

TeacherHead::TeacherHead(const Logits& logits, int64_t vocabulary)
    : hidden_(logits.hidden.value().matrix()), vocabulary_(vocabulary), cap_(logits.cap) {
  require(logits.head->shape()[0] == vocabulary,
          "kl_divergence: the teacher has {} classes, and the student {}", logits.head->shape()[0],
          vocabulary);
  const ContextScope no_recipe({});
  const Autocast own_dtype(hidden_.dtype());
  layer_ = PrecisionPlan::layer_for(*logits.head);
}

Tensor TeacherHead::logits(int64_t first, int64_t count) const {
  const ContextScope unobserved({});
  const Tensor products = Tensor::empty({count, vocabulary_}, DType::fp32, hidden_.device());
  layer_->forward(hidden_.slice(first, count), nullptr, products, false);
  return capped(products, cap_).value();
}

void run_on_no_rows(QuantizedLinear& layer, const Parameter& head, const Tensor& hidden, bool with_backward) {
  if (!ParameterStorage::of(head).pass_ranks().in_lockstep) return;
  const Tensor row = Tensor::zeros({1, hidden.columns()}, hidden.dtype(), hidden.device());
  const Tensor products = Tensor::empty({1, layer.padded_outputs()}, autocast_dtype(), hidden.device());
  const kernels::ColumnwiseOperand saved = layer.forward(row, nullptr, products, with_backward);
  if (with_backward) layer.backward(products, saved, kernels::empty_like(row));
}

ChunkedHead::ChunkedHead(const Logits& logits, const Tensor& targets, const Logits* teacher)
    : head_(*logits.head),
      layer_(PrecisionPlan::layer_for(*logits.head)),
      hidden_(logits.hidden.value()),
      targets_(targets.flat()),
      totals_(Tensor::zeros({teacher != nullptr ? int64_t{kernels::kDivergenceColumns} : 2}, DType::fp32,
                            hidden_.device())),
      vocabulary_(logits.head->shape()[0]),
      dtype_(autocast_dtype()),
      logits_dtype_(PrecisionPlan::logits_dtype()),
      cap_(logits.cap),
      z_loss_(current_context().z_loss) {
  if (teacher != nullptr) teacher_.emplace(*teacher, vocabulary_);
}

void ChunkedHead::finish() {
  if (!finished_) run({}, {});
}

Tensor ChunkedHead::backward(const Tensor& upstream) {
  Tensor at_hidden = kernels::empty_like(hidden_);
  run(upstream, at_hidden);
  hidden_ = {};
  teacher_ = {};
  return at_hidden;
}

void ChunkedHead::run(const Tensor& upstream, const Tensor& at_hidden) {
  const int64_t rows = hidden_.rows();
  const int64_t columns = layer_->padded_outputs();
  const int64_t most_bytes = Logits::chunk_on(hidden_.device()) * size_of(DType::fp32);
  const int64_t most_rows = std::max<int64_t>(most_bytes / size_of(logits_dtype_) / columns, 1);
  // Chunks have nearly equal sizes, and large ones are rounded up to whole GEMM tiles.
  const int64_t chunks = std::max<int64_t>(ceil_div(rows, most_rows), 1);
  const int64_t chunk = round_up(ceil_div(rows, chunks), most_rows >= 1024 ? 128 : 1);
  const Tensor losses = Tensor::empty({rows, totals_.elements()}, DType::fp32, hidden_.device());
  for (int64_t first = 0; first < rows; first += chunk) {
    const int64_t count = std::min(chunk, rows - first);
    const Tensor products = Tensor::empty({count, columns}, logits_dtype_, hidden_.device());
    const kernels::ColumnwiseOperand saved =
        layer_->forward(hidden_.matrix().slice(first, count), nullptr, products, upstream.defined());
    const Incoming gradient = score({.logits = capped(products, cap_).value(),
                                     .targets = targets_.slice(first, count),
                                     .ignored_target = kIgnoredTarget,
                                     .losses = losses.slice(first, count),
                                     .upstream = upstream,
                                     .padding = columns - vocabulary_,
                                     .z_loss = z_loss_},
                                    first);
    if (upstream.defined()) layer_->backward(gradient, saved, at_hidden.matrix().slice(first, count));
  }
  if (rows == 0) run_on_no_rows(*layer_, head_, hidden_, upstream.defined());
  totals_.copy_from(kernels::sum(losses, 0));
  current_context().hooks.inspect(totals_, "the result of", {teacher_ ? "kl_divergence" : "cross_entropy"});
  finished_ = true;
}

// Writes the losses of the chunk that starts at row `first`. In backward it also returns the gradient of the
// head's products, which overwrites the logits if their dtypes match and there is no cap.
Incoming ChunkedHead::score(kernels::CrossEntropyArguments task, int64_t first) const {
  const bool is_backward = task.upstream.defined();
  if (is_backward)
    task.gradient =
        logits_dtype_ == dtype_ && cap_ == 0 ? task.logits : kernels::empty_like(task.logits, dtype_);
  const auto request = is_backward && !teacher_ && cap_ == 0
                           ? layer_->gradient_request(task.logits.shape(), true)
                           : std::nullopt;
  if (request) return kernels::cross_entropy(task, *request);
  teacher_ ? kernels::divergence(task, teacher_->logits(first, task.logits.rows()))
           : kernels::cross_entropy(task);
  if (!is_backward || cap_ == 0) return task.gradient;
  const Var share = Var(task.logits) / cap_;
  return to(task.gradient * (1 - share * share), dtype_).value();
}

}  // namespace mantissa
