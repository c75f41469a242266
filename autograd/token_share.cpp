#include "autograd/token_share.h"

#include <algorithm>
#include <utility>

#include "autograd/forward_context.h"
#include "autograd/parameter_storage.h"
#include "autograd/tape.h"
#include "core/check.h"
#include "kernels/layout.h"

namespace mantissa {
namespace {

// Collectives take equal slices, so the last ranks' rows are padded to this many.
int64_t padded_rows(const TokenShare& share) {
  return ceil_div(share.batch * share.positions().count, share.sequence->size());
}

}  // namespace

TokenShare TokenShare::for_model_of(const Parameter& parameter, const Shape& tokens) {
  if (!parameter.has_value()) return {};
  const PassRanks ranks = ParameterStorage::of(parameter).pass_ranks();
  if (ranks.context == nullptr && ranks.sequence == nullptr) return {};
  require(tokens.rank() == 2, "ranks that share sequences need tokens and targets of [batch, tokens], not {}",
          tokens);
  return {ranks.context, ranks.sequence, tokens[0], tokens[1]};
}

TokenShare::Range TokenShare::positions_of(int context_rank) const {
  const int64_t ranks = context != nullptr ? context->size() : 1, first = length * context_rank / ranks;
  return {first, length * (context_rank + 1) / ranks - first};
}

TokenShare::Range TokenShare::positions() const {
  return positions_of(context != nullptr ? context->rank() : 0);
}

TokenShare::Range TokenShare::rows() const {
  const int64_t all = batch * positions().count;
  if (sequence == nullptr) return {0, all};
  const int64_t first = std::min(padded_rows(*this) * sequence->rank(), all);
  return {first, std::min(padded_rows(*this), all - first)};
}

std::vector<TokenShare::Run> TokenShare::runs() const {
  const Range held = positions(), own = rows();
  std::vector<Run> found;
  for (int64_t row = 0; row < own.count; row += found.back().count) {
    const int64_t place = (own.first + row) % held.count;
    found.push_back({row, std::min(held.count - place, own.count - row), (own.first + row) / held.count,
                     held.first + place});
  }
  return found;
}

Tensor TokenShare::at_positions(const Tensor& whole, int axis) const {
  if (context == nullptr) return whole;
  const auto [first, count] = positions();
  Tensor part = Tensor::empty(whole.shape().with(axis, count), whole.dtype(), whole.device());
  kernels::copy_along(axis, count, whole, first, part, 0);
  return part;
}

Tensor TokenShare::own(const Tensor& whole) const {
  Tensor part = at_positions(whole);
  if (sequence == nullptr) return part;
  return part.reshape(part.shape().without(0).with(0, batch * positions().count))
      .slice(rows().first, rows().count);
}

Tensor TokenShare::gathered(const Tensor& own) const {
  require(own.rows() == rows().count,
          "under `sequence_parallel` a split layer takes the rank's {} tokens, not {}", rows().count,
          own.shape());
  const int64_t each = padded_rows(*this), held = positions().count;
  const Tensor all = Tensor::empty({each * sequence->size(), own.columns()}, own.dtype(), own.device());
  all.slice(each * sequence->rank(), own.rows()).copy_from(own.matrix());
  if (each > 0) sequence->all_gather(all.flat());
  return all.slice(0, batch * held).reshape({batch, held, own.columns()});
}

Tensor TokenShare::scattered(const Tensor& partial) const {
  const int64_t each = padded_rows(*this), padded = each * sequence->size();
  // The collective works in place, and the partial sums may be read again.
  const Tensor all = Tensor::empty({padded, partial.columns()}, partial.dtype(), partial.device());
  all.slice(0, partial.rows()).copy_from(partial.matrix());
  all.slice(partial.rows(), padded - partial.rows()).zero();
  if (each > 0) sequence->reduce_scatter(all.flat());
  return all.slice(each * sequence->rank(), rows().count).clone();
}

Var gather_tokens(const Var& x, const TokenShare& share) {
  return record("gather_tokens", share.gathered(x.value()), {x},
                [share, shape = x.shape()](const Tensor& gradient) {
                  return std::vector{share.scattered(gradient).reshape(shape)};
                });
}

Var scatter_tokens(const Var& x, const TokenShare& share) {
  return record("scatter_tokens", share.scattered(x.value()), {x},
                [share, shape = x.shape()](const Tensor& gradient) {
                  return std::vector{share.gathered(gradient).reshape(shape)};
                });
}

TokenScope::TokenScope(const TokenShare& share) : outer_(std::exchange(current_context().tokens, share)) {}
TokenScope::~TokenScope() { current_context().tokens = outer_; }

}  // namespace mantissa
