#include "autograd/vocabulary_parallel.h"

#include <algorithm>
#include <numeric>

#include "autograd/chunked_head.h"
#include "autograd/node.h"
#include "autograd/ops.h"
#include "autograd/parameter_storage.h"
#include "autograd/precision_plan.h"
#include "kernels/backend.h"
#include "kernels/embedding.h"
#include "kernels/indexing.h"
#include "kernels/reduce.h"

namespace mantissa {
namespace {

int64_t first_row_of(const Parameter& table) {
  const Communicator& ranks = *ParameterStorage::of(table).split_over();
  return table.shape()[0] * ranks.rank() / ranks.size();
}

// Each id's row in this rank's part of the table, or −1. An id outside the vocabulary is an error.
Tensor local_rows(const Parameter& table, const Tensor& ids) {
  Tensor& map = ParameterStorage::of(table).rows_of_ids;
  if (!map.defined()) {
    std::vector<int32_t> rows(table.shape()[0], -1);
    std::iota(rows.begin() + first_row_of(table), rows.begin() + first_row_of(table) + table.local_shape()[0],
              0);
    map = Tensor::from_ints({table.shape()[0]}, rows).to(ids.device());
  }
  return kernels::gather(map, 0, ids.flat());
}

Tensor or_zero(const Tensor& mask, const Tensor& ids) {
  return kernels::select(mask, ids, Tensor::zeros(ids.shape(), DType::int32, ids.device()));
}

Var column(const Var& values) { return reshape(values, {values.value().elements(), 1}); }

// Like `ChunkedHead`, for one rank's range of the vocabulary.
class HeadPart {
 public:
  HeadPart(const TokenShare& share, const Logits& logits, const Tensor& targets, const Logits* teacher)
      : share_(share),
        head_(*logits.head),
        layer_(PrecisionPlan::layer_for(*logits.head)),
        hidden_(logits.hidden.value()),
        cap_(logits.cap) {
    const Tensor all = share.at_positions(targets).flat();
    counted_ = ne(all, kIgnoredTarget);
    const Tensor rows = local_rows(head_, or_zero(counted_, all));
    owned_ = (Var(counted_) * (Var(rows) >= 0)).value();
    targets_ = or_zero(owned_, rows);
    if (teacher != nullptr)
      teacher_.emplace(Logits{share.at_positions(teacher->hidden.value()), teacher->head, teacher->cap},
                       head_.shape()[0]);
  }

  const Tensor& loss() const { return loss_; }
  Tensor count() const { return kernels::sum(owned_, 0); }
  void finish() {
    if (!finished_) run({});
  }

  // Adds up the loss. With `upstream`, also returns the gradient of this rank's rows of the hidden state.
  Tensor run(const Tensor& upstream) {
    const NoGrad only_values;
    const Tensor hidden = share_.gathered(hidden_).matrix();
    const Tensor at_hidden = upstream.defined() ? kernels::empty_like(hidden) : Tensor();
    // All ranks must cut the same chunks, and a teacher's logits are whole.
    const int64_t columns = ceil_div(head_.shape()[0], teacher_ ? 1 : share_.sequence->size());
    const int64_t chunk = std::max<int64_t>(Logits::chunk_on(hidden.device()) / kLiveArrays / columns, 1);
    loss_.zero();
    for (int64_t first = 0; first < hidden.rows(); first += chunk) {
      const int64_t rows = std::min(chunk, hidden.rows() - first);
      const Tensor products =
          Tensor::empty({rows, head_.local_shape()[0]}, PrecisionPlan::logits_dtype(), hidden.device());
      const kernels::ColumnwiseOperand saved =
          layer_->forward(hidden.slice(first, rows), nullptr, products, upstream.defined());
      const Tensor gradient = score(to(capped(products, cap_), DType::fp32), first, upstream);
      if (upstream.defined()) layer_->backward(gradient, saved, at_hidden.slice(first, rows));
    }
    if (hidden.rows() == 0) run_on_no_rows(*layer_, head_, hidden, upstream.defined());
    current_context().hooks.inspect(loss_, "the result of", {teacher_ ? "kl_divergence" : "cross_entropy"});
    finished_ = true;
    return upstream.defined() ? share_.scattered(at_hidden) : Tensor();
  }

 private:
  static constexpr int64_t kLiveArrays = 4;  // as large as a chunk's logits

  // The log-sum-exp of each row over the whole vocabulary, from that over each rank's part.
  Var over_all_ranks(const Var& own) const {
    const Communicator& ranks = *share_.sequence;
    const Tensor all = Tensor::empty({ranks.size(), own.shape()[0]}, DType::fp32, own.value().device());
    ranks.own_slice(all.flat()).copy_from(own.value());
    ranks.all_gather(all.flat());
    const Var by_row = transpose(all), largest = top_k(by_row, 1).values;
    return log(sum(exp(by_row - largest), 1)) + reshape(largest, own.shape());
  }

  // Adds this rank's part of a chunk's loss, and returns the gradient of the head's products, if one is
  // wanted.
  Tensor score(const Var& logits, int64_t first, const Tensor& upstream) const {
    const int64_t rows = logits.shape()[0];
    const Tensor targets = targets_.slice(first, rows), counted = counted_.slice(first, rows),
                 owned = owned_.slice(first, rows);
    // The loss over this rank's part alone is its log-sum-exp less one logit.
    const Tensor losses = Tensor::empty({rows, 2}, DType::fp32, logits.value().device());
    kernels::cross_entropy({logits.value(), targets, kIgnoredTarget, losses});
    const Var picked = reshape(gather(logits, 1, targets.reshape({rows, 1})), {rows});
    const Var own = reshape(slice(losses, 1, 0, 1), {rows}) + picked, whole = over_all_ranks(own);

    Var taught;
    if (teacher_) {
      const Var logs =
          slice(log_softmax(teacher_->logits(first, rows)), 1, first_row_of(head_), logits.shape()[1]);
      taught = exp(logs);
      const Var terms = where(taught > 0, taught * (logs - logits + column(whole)), 0);
      kernels::binary(kernels::Binary::add, loss_, sum(where(counted, sum(terms, 1), 0)).value(), loss_);
    } else {
      kernels::binary(kernels::Binary::add, loss_, sum(where(owned, whole - picked, 0)).value(), loss_);
    }
    if (!upstream.defined()) return {};

    const Var weights = Var(counted) * upstream;
    Var gradient = softmax(logits) * column(weights * exp(own - whole) * (1 + 2 * z_loss_ * whole));
    if (teacher_) {
      gradient = gradient - taught * column(weights);
    } else {
      kernels::scatter_add(column(-(Var(owned) * upstream)).value(), 1, targets.reshape({rows, 1}),
                           gradient.value());
    }
    if (cap_ != 0) gradient = gradient * (1 - logits * logits / (cap_ * cap_));
    return to(gradient, dtype_).value();
  }

  TokenShare share_;
  Parameter& head_;
  std::shared_ptr<QuantizedLinear> layer_;
  std::optional<TeacherHead> teacher_;
  Tensor hidden_, loss_ = Tensor::zeros({}, DType::fp32, hidden_.device());
  // For each of the context rank's tokens: whether it has a target, whether that is in this rank's part, and
  // its row there or else 0.
  Tensor counted_, owned_, targets_;
  DType dtype_ = autocast_dtype();
  float cap_, z_loss_ = current_context().z_loss;
  bool finished_ = false;
};

}  // namespace

Var embed_by_vocabulary(const TokenShare& share, const Tensor& ids, Parameter& table,
                        std::optional<int64_t> padding) {
  require(share.sequence != nullptr,
          "{} is split by `sequence_parallel`, so only its engine can run it; save the model and load that",
          table.name());
  const Tensor rows = local_rows(table, share.at_positions(ids));
  const Tensor own =
      share.scattered(kernels::sum_rows(table.value_as(autocast_dtype()), rows.reshape({rows.elements(), 1}),
                                        {}, PrecisionPlan::residual_dtype()));
  const int64_t kept = padding ? *padding - first_row_of(table) : -1;
  const auto backward = [share, rows, &table, kept](std::span<const Tensor> arrived) {
    const Tensor total = table.gradient();
    const Tensor untouched = kept >= 0 && kept < total.rows() ? total.slice(kept, 1).clone() : Tensor();
    kernels::embed_backward(share.gathered(arrived[0]).matrix(), rows, total, true);
    if (untouched.defined()) total.slice(kept, 1).copy_from(untouched);
    return std::vector<Tensor>();
  };
  current_context().hooks.show_activation(table, own);
  return record_many({"embedding", &table}, {own}, {}, backward)[0];
}

Loss loss_by_vocabulary(const TokenShare& share, const Logits& logits, const Tensor& targets,
                        const Logits* teacher) {
  const auto part = std::make_shared<HeadPart>(share, logits, targets, teacher);
  const auto backward = [part](std::span<const Tensor> arrived) {
    return std::vector{part->run(arrived[0])};
  };
  return {record_many({"head", logits.head}, {part->loss()}, {logits.hidden}, backward)[0], part->count(),
          [part] { part->finish(); }};
}

}  // namespace mantissa
