#include <algorithm>
#include <cmath>
#include <numeric>

#include "inference/sequence.h"
#include "tests/support/expectations.h"
#include "tests/support/instruction_sets.h"

namespace mantissa::test {
namespace {

MANTISSA_KERNEL_SUITE(Sampler);

using kernels::Draw;

// `transformers`' filters, and then the inverse of the cumulative distribution.
int32_t reference(const Doubles& logits, const Draw& draw) {
  std::vector<int32_t> order(logits.size());
  std::iota(order.begin(), order.end(), 0);
  if (draw.top_k > 0 || draw.top_p < 1)
    std::ranges::stable_sort(order, std::greater(), [&](int32_t id) { return logits[id]; });
  if (draw.top_k > 0) order.resize(draw.top_k);
  Doubles below{0};
  for (const int32_t id : order) below.push_back(below.back() + std::exp(logits[id] / draw.temperature));
  const double kept = *std::ranges::lower_bound(below, draw.top_p * below.back());
  return order[std::ranges::upper_bound(below, draw.uniform * kept) - below.begin() - 1];
}

Doubles sampled(const Tensor& logits, std::span<const Draw> draws) {
  const Tensor tokens = blank({logits.rows()}, DType::int32);
  kernels::sample(logits, as_tensor(draws).to(device()), tokens);
  return doubles(tokens);
}

TEST_P(Sampler, DrawsAsASortedReferenceDoes) {
  std::vector<Draw> draws;
  for (const double uniform : {0.0, 0.37, 0.93}) {
    for (const auto& [top_k, top_p] : {std::pair(0, 1.0), {40, 1.0}, {0, 0.8}, {25, 0.6}})
      draws.push_back({1.3, top_k, top_p, uniform});
  }
  // In BF16 many logits are equal.
  const Doubles values = doubles(random_tensor({std::ssize(draws), 700}, 1, DType::bf16, 2));
  Doubles expected;
  for (int64_t row = 0; row < std::ssize(draws); ++row)
    expected.push_back(reference({values.begin() + 700 * row, values.begin() + 700 * (row + 1)}, draws[row]));
  EXPECT_EQ(sampled(tensor_of({std::ssize(draws), 700}, {values.begin(), values.end()}), draws), expected);
}

TEST_P(Sampler, GreedyTakesTheLowestOfEqualIdsAndNoTokenFromANonFiniteRow) {
  const std::vector<Draw> draws{{0, 0, 1, 0.5}, {0, 0, 1, 0.5}, {1, 0, 1, 0.5}, {1e-300, 0, 1, 0.999}};
  EXPECT_EQ(sampled(tensor_of({4, 3}, {-2, -1, -1, 0, NAN, 1, 0, 0, -INFINITY, 1, 3, 2}), draws),
            Doubles({1, -1, -1, 1}));
}

}  // namespace
}  // namespace mantissa::test
