#include "autograd/dispatch.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "autograd/node.h"
#include "core/host_device.h"
#include "kernels/embedding.h"

namespace mantissa {
namespace {

int64_t total_of(const std::vector<int64_t>& sizes) { return std::reduce(sizes.begin(), sizes.end()); }

std::vector<Tensor> views_of(const Tensor& x, const std::vector<int64_t>& sizes) {
  std::vector<Tensor> views;
  views.reserve(sizes.size());
  for (int64_t first = 0; const int64_t size : sizes)
    views.push_back(x.slice(std::exchange(first, first + size), size));
  return views;
}

Tensor traded(const Tensor& x, const Communicator& ranks, const std::vector<int64_t>& sent,
              const std::vector<int64_t>& received) {
  Tensor out = Tensor::empty({total_of(received), x.columns()}, x.dtype(), x.device());
  const auto by_rank = [](const std::vector<Tensor>& views) {
    std::vector<Transfer> transfers;
    transfers.reserve(views.size());
    for (const Tensor& view : views) transfers.push_back({static_cast<int>(transfers.size()), view});
    return transfers;
  };
  ranks.exchange(by_rank(views_of(x, sent)), by_rank(views_of(out, received)));
  return out;
}

Tensor summed(const Tensor& x, const Communicator& ranks) {
  Tensor total = x.clone();
  if (total.elements() > 0) ranks.all_reduce_sum(total);
  return total;
}

}  // namespace

Grouping::Grouping(const Tensor& groups_of_items, int64_t groups, int64_t multiple, Device device)
    : sizes_(groups) {
  const std::span<const int32_t> keys = groups_of_items.ints();
  for (const int32_t group : keys) ++sizes_[group];
  for (int64_t& size : sizes_) size = round_up(size, multiple);
  std::vector<int64_t> next(groups);
  std::exclusive_scan(sizes_.begin(), sizes_.end(), next.begin(), int64_t{0});
  const int64_t rows = total_of(sizes_), each = groups_of_items.columns();
  // One buffer, so that a GPU needs one upload.
  const Tensor lists = Tensor::empty({std::ssize(keys) + 2 * rows}, DType::int32);
  const std::span<int32_t> all = lists.ints(), items = all.subspan(keys.size(), rows),
                           tokens = all.last(rows);
  std::ranges::fill(all, -1);
  for (int32_t item = 0; item < std::ssize(keys); ++item) {
    const int64_t row = next[keys[item]]++;
    all[item] = static_cast<int32_t>(row);
    items[row] = item;
    tokens[row] = static_cast<int32_t>(item / each);
  }
  const std::vector<Tensor> views = views_of(lists.to(device), {std::ssize(keys), rows, rows});
  rows_of_items_ = views[0].reshape(groups_of_items.matrix().shape());
  items_of_rows_ = views[1].reshape({rows, 1});
  tokens_of_rows_ = views[2].reshape({rows, 1});
}

Var Grouping::spread(const Var& tokens) const {
  return record("dispatch", kernels::sum_rows(tokens.value(), tokens_of_rows_, {}, tokens.dtype()), {tokens},
                [rows = rows_of_items_, shape = tokens.shape()](const Tensor& gradient) {
                  return std::vector{kernels::sum_rows(gradient, rows, {}, gradient.dtype()).reshape(shape)};
                });
}

Var Grouping::collect(const Var& rows, const Var& weights) const {
  const auto backward = [*this, factors = weights.value(),
                         values =
                             weights.needs_gradient() ? rows.value() : Tensor()](const Tensor& gradient) {
    const Tensor by_row = factors.defined() ? kernels::sum_rows(factors.reshape({factors.elements(), 1}),
                                                                items_of_rows_, {}, DType::fp32)
                                            : Tensor();
    return std::vector{kernels::sum_rows(gradient, tokens_of_rows_, by_row, gradient.dtype()),
                       values.defined()
                           ? kernels::dot_rows(values, rows_of_items_, gradient).reshape(factors.shape())
                           : Tensor()};
  };
  return record("combine", kernels::sum_rows(rows.value(), rows_of_items_, weights.value(), rows.dtype()),
                {rows, weights}, backward);
}

std::vector<Var> split_rows(const Var& x, const std::vector<int64_t>& sizes) {
  const auto backward = [sizes, shape = x.shape(), dtype = x.dtype(),
                         device = x.value().device()](std::span<const Tensor> arrived) {
    const Tensor whole = Tensor::empty(shape, dtype, device);
    for (size_t part = 0; const Tensor& view : views_of(whole, sizes)) {
      arrived[part].defined() ? view.copy_from(arrived[part]) : view.zero();
      ++part;
    }
    return std::vector{whole};
  };
  return record_many({"split"}, views_of(x.value(), sizes), {x}, backward);
}

Var join_rows(const std::vector<Var>& parts) {
  std::vector<int64_t> sizes(parts.size());
  std::ranges::transform(parts, sizes.begin(), [](const Var& part) { return part.shape()[0]; });
  const Tensor whole =
      Tensor::empty(parts[0].shape().with(0, total_of(sizes)), parts[0].dtype(), parts[0].value().device());
  for (size_t part = 0; const Tensor& view : views_of(whole, sizes)) view.copy_from(parts[part++].value());
  return record("join", whole, parts, [sizes](const Tensor& gradient) { return views_of(gradient, sizes); });
}

Var trade_rows(const Var& x, const Communicator& ranks, const std::vector<int64_t>& sent,
               const std::vector<int64_t>& received) {
  // Every rank must join the backward all-to-all, even one whose rows depend on nothing that is trained.
  const Var input = is_recording() && !x.needs_gradient() ? Var::leaf(x.value()) : x;
  return record("all_to_all", traded(x.value(), ranks, sent, received), {input},
                [&ranks, sent, received](const Tensor& gradient) {
                  return std::vector{traded(gradient, ranks, received, sent)};
                });
}

Var as_input_of_parts(const Var& x, const Communicator& ranks) {
  return record("share", x.value(), {x},
                [&ranks](const Tensor& gradient) { return std::vector{summed(gradient, ranks)}; });
}

Var sum_of_parts(const Var& x, const Communicator& ranks) {
  return record("all_reduce", summed(x.value(), ranks), {x},
                [](const Tensor& gradient) { return std::vector{gradient}; });
}

}  // namespace mantissa
