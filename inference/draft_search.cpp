#include "inference/draft_search.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <utility>

#include "kernels/indexing.h"

namespace mantissa {
namespace {

constexpr int64_t kGuesses = 12;
// A greedy model takes its best token more often than that token's probability says.
constexpr double kGreedyTemperature = 0.5;
// A node below this score is not worth its row in the pass.
constexpr float kLeastScore = 0.03F;
// What a node's best child usually keeps of its score.
constexpr float kUsualShare = 0.7F;

}  // namespace

std::vector<Guesses> guesses_from(const Tensor& logits, std::span<const kernels::Draw> draws,
                                  std::span<const int32_t> vocabulary) {
  const int64_t count = std::min(kGuesses, logits.columns());
  const Tensor best = kernels::top_k(logits, count),
               drawn = Tensor::empty({logits.rows()}, DType::int32, logits.device());
  kernels::sample(logits, as_tensor(draws).to(logits.device()), drawn);
  const Tensor values = kernels::gather(logits, 1, best).to(Device::cpu), columns = best.to(Device::cpu),
               choices = drawn.to(Device::cpu);
  std::vector<Guesses> all(draws.size());
  for (int64_t row = 0; row < logits.rows(); ++row) {
    const int32_t choice = choices.ints()[row];
    if (choice == kernels::kNoToken) continue;
    const bool samples = draws[row].temperature > 0;
    const float* top = &values.floats()[row * count];
    Guesses& guesses = all[row];
    float total = 0, of_choice = 0;
    for (int64_t rank = 0; rank < count; ++rank) {
      const auto weight = static_cast<float>(
          std::exp((top[rank] - top[0]) / (samples ? draws[row].temperature : kGreedyTemperature)));
      total += guesses.emplace_back(columns.ints()[row * count + rank], weight).second;
      if (guesses.back().first == choice) of_choice = weight;
    }
    // The drafter has drawn with the model's own random number, so its choice is likelier than its
    // probability.
    const float boost = samples ? std::sqrt(of_choice / total) : 0;
    for (auto& [token, chance] : guesses) {
      chance = samples && token == choice
                   ? boost
                   : (1 - boost) * chance / std::max(total - (samples ? of_choice : 0), 1e-9F);
      if (!vocabulary.empty()) token = vocabulary[token];
    }
  }
  return all;
}

void DraftSearch::add_children(int32_t parent, const Guesses& guesses) {
  const Scored above = parent == DraftNode::kRoot ? Scored{{0, 0, 0}, 1} : nodes_[parent];
  for (const auto& [token, chance] : guesses) {
    const float score = above.score * std::min(chance, 1.0F);
    if (score >= kLeastScore) nodes_.push_back({{token, parent, above.node.depth + 1}, score});
  }
}

// No child scores above its parent, and a tie goes to the parent, so the best nodes are connected.
std::vector<int32_t> DraftSearch::ranked() const {
  std::vector<int32_t> order(nodes_.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, std::greater(), [&](int32_t node) { return nodes_[node].score; });
  order.resize(std::min(std::ssize(order), room_));
  return order;
}

std::vector<int32_t> DraftSearch::take_frontier(int64_t most, float least) {
  const std::vector<int32_t> order = ranked();
  if (std::ssize(order) == room_ && room_ > 0)
    least = std::max(least, nodes_[order.back()].score / kUsualShare);
  std::vector<int32_t> frontier;
  for (const int32_t node : order) {
    if (std::ssize(frontier) >= most || nodes_[node].score < least) break;
    if (!std::exchange(nodes_[node].is_expanded, true)) frontier.push_back(node);
  }
  return frontier;
}

std::vector<DraftNode> DraftSearch::best() const {
  const std::vector<int32_t> order = ranked();
  std::vector<DraftNode> tree;
  for (const int32_t index : order) {
    DraftNode& node = tree.emplace_back(nodes_[index].node);
    if (node.parent != DraftNode::kRoot)
      node.parent = static_cast<int32_t>(std::ranges::find(order, node.parent) - order.begin());
  }
  return tree;
}

}  // namespace mantissa
