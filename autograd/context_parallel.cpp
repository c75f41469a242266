#include "autograd/context_parallel.h"

#include <algorithm>

#include "autograd/tape.h"
#include "core/communicator.h"
#include "kernels/backend.h"
#include "kernels/elementwise.h"
#include "kernels/layout.h"

namespace mantissa {
namespace {

// How the columns of some heads are dealt to the ranks. If there are fewer heads than ranks, neighbouring
// ranks get copies of one.
struct Section {
  int64_t first_column, heads;
};

// Moves a tensor between two forms: "by token" is [batch, this rank's positions, all columns], and "by head"
// is [batch, all positions, this rank's columns].
struct HeadTrade {
  int64_t width_of(const Section& section) const {
    return std::max<int64_t>(section.heads / ranks(), 1) * head_size;
  }
  int64_t column_of(const Section& section, int rank) const {
    return section.first_column + section.heads * rank / ranks() * head_size;
  }
  int ranks() const { return share.context->size(); }

  Tensor block(int rank, const Tensor& like) const {
    int64_t columns = 0;
    for (const Section& section : sections) columns += width_of(section);
    return Tensor::empty({share.batch, share.positions_of(rank).count, columns}, like.dtype(), like.device());
  }

  Tensor to_heads(const Tensor& by_token) const {
    std::vector<Transfer> sends, receives;
    for (int peer = 0; peer < ranks(); ++peer) {
      receives.push_back({peer, block(peer, by_token)});
      sends.push_back({peer, block(share.context->rank(), by_token)});
      for (int64_t done = 0; const Section& section : sections) {
        kernels::copy_along(2, width_of(section), by_token, column_of(section, peer), sends.back().tensor,
                            done);
        done += width_of(section);
      }
    }
    share.context->exchange(std::move(sends), receives);
    Tensor by_head =
        Tensor::empty(receives[0].tensor.shape().with(1, share.length), by_token.dtype(), by_token.device());
    for (const auto& [peer, part] : receives)
      kernels::copy_along(1, part.shape()[1], part, 0, by_head, share.positions_of(peer).first);
    return by_head;
  }

  // The copies of a head are summed, in rank order.
  Tensor to_tokens(const Tensor& by_head) const {
    std::vector<Transfer> sends, receives;
    for (int peer = 0; peer < ranks(); ++peer) {
      receives.push_back({peer, block(share.context->rank(), by_head)});
      sends.push_back({peer, block(peer, by_head)});
      const auto [first, count] = share.positions_of(peer);
      kernels::copy_along(1, count, by_head, first, sends.back().tensor, 0);
    }
    share.context->exchange(std::move(sends), receives);
    const Shape shape =
        receives[0].tensor.shape().with(2, sections.back().first_column + sections.back().heads * head_size);
    Tensor by_token = Tensor::empty(shape, by_head.dtype(), by_head.device());
    for (int64_t done = 0; const Section& section : sections) {
      const int64_t width = width_of(section), copies = std::max<int64_t>(ranks() / section.heads, 1);
      for (int peer = 0; peer < ranks(); peer += static_cast<int>(copies)) {
        const Tensor& first = receives[peer].tensor;
        copies == 1
            ? kernels::copy_along(2, width, first, done, by_token, column_of(section, peer))
            : kernels::copy_along(2, width, summed(std::span(receives).subspan(peer, copies), done, width), 0,
                                  by_token, column_of(section, peer));
      }
      done += width;
    }
    return by_token;
  }

  static Tensor summed(std::span<const Transfer> copies, int64_t first_column, int64_t width) {
    const Tensor& like = copies[0].tensor;
    const Tensor total = Tensor::zeros(like.shape().with(2, width), DType::fp32, like.device());
    const Tensor term = kernels::empty_like(total, like.dtype());
    for (const Transfer& copy : copies) {
      kernels::copy_along(2, width, copy.tensor, first_column, term, 0);
      kernels::binary(kernels::Binary::add, total, term, total);
    }
    return kernels::converted(total, like.dtype());
  }

  TokenShare share;
  int64_t head_size;
  std::vector<Section> sections;
};

}  // namespace

Var attend_across(const TokenShare& share, const Var& qkv, const Heads& heads,
                  FunctionRef<Var(const Var&, const Heads&)> attend) {
  const int64_t ranks = share.context->size();
  const Shape expected{share.batch, share.positions().count, heads.columns()};
  require(qkv.shape() == expected && heads.queries % ranks == 0 &&
              (heads.keys % ranks == 0 || ranks % heads.keys == 0),
          "attention: `context_parallel` {} cannot share {} query and {} key heads of shape {}", ranks,
          heads.queries, heads.keys, qkv.shape());
  const Section queries{0, heads.queries}, keys{heads.query_columns(), heads.keys},
      values{heads.query_columns() + heads.key_columns(), heads.keys};
  const HeadTrade there{share, heads.size, {queries, keys, values}}, back{share, heads.size, {queries}};
  const Var attended =
      attend(record("tokens_to_heads", there.to_heads(qkv.value()), {qkv},
                    [there](const Tensor& gradient) { return std::vector{there.to_tokens(gradient)}; }),
             {heads.queries / ranks, std::max<int64_t>(heads.keys / ranks, 1), heads.size});
  return record("heads_to_tokens", back.to_tokens(attended.value()), {attended},
                [back](const Tensor& gradient) { return std::vector{back.to_heads(gradient)}; });
}

}  // namespace mantissa
