#include "inference/block_pool.h"

#include <algorithm>
#include <numeric>
#include <utility>

namespace mantissa {

using kernels::kBlockTokens;

BlockPool::BlockPool(int64_t blocks) : blocks_(blocks), free_(blocks) {
  std::iota(free_.rbegin(), free_.rend(), 0);
}

// Fewer tokens than a block's are padded with one that matches nothing.
BlockPool::Edge BlockPool::edge_of(int32_t parent, std::span<const int32_t> tokens) {
  Edge edge{parent, {}};
  edge.second.fill(-1);
  std::ranges::copy(tokens.first(std::min<size_t>(tokens.size(), kBlockTokens)), edge.second.begin());
  return edge;
}

BlockPool::Match BlockPool::match(int32_t root, std::span<const int32_t> tokens) const {
  Match found;
  Edge wanted = edge_of(root, tokens);
  auto next = tree_.lower_bound(wanted);
  for (; next != tree_.end() && next->first == wanted; next = tree_.lower_bound(wanted)) {
    found.blocks.push_back(next->second);
    found.idle += blocks_[next->second].users == 0 ? 1 : 0;
    tokens = tokens.subspan(kBlockTokens);
    wanted = edge_of(next->second, tokens);
  }
  // In sorted order, the sibling with the longest common prefix is a neighbour.
  for (const auto sibling : {next, next == tree_.begin() ? next : std::prev(next)}) {
    if (sibling == tree_.end() || sibling->first.first != wanted.first) continue;
    const auto common = static_cast<int32_t>(std::ranges::mismatch(wanted.second, sibling->first.second).in1 -
                                             wanted.second.begin());
    if (common > found.shared_slots)
      std::tie(found.partial, found.shared_slots) = std::pair(sibling->second, common);
  }
  return found;
}

int32_t BlockPool::allocate() {
  if (free_.empty()) {
    Block& oldest = blocks_[idle_.front()];
    tree_.erase(oldest.node);
    oldest.is_shared = false;
    free_.push_back(idle_.front());
    idle_.pop_front();
  }
  const int32_t block = free_.back();
  free_.pop_back();
  blocks_[block].users = 1;
  return block;
}

void BlockPool::use(int32_t block) {
  if (blocks_[block].users++ == 0) idle_.erase(blocks_[block].idle_place);
}

void BlockPool::release(int32_t block) {
  Block& state = blocks_[block];
  if (--state.users > 0) return;
  if (state.is_shared) {
    state.idle_place = idle_.insert(idle_.end(), block);
  } else {
    free_.push_back(block);
  }
}

void BlockPool::share(int32_t parent, std::span<const int32_t> tokens, int32_t& block) {
  const auto [node, is_new] = tree_.emplace(edge_of(parent, tokens), block);
  if (is_new) {
    blocks_[block].is_shared = true;
    blocks_[block].node = node;
    return;
  }
  use(node->second);
  release(std::exchange(block, node->second));
}

}  // namespace mantissa
