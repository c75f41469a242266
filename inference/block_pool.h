#pragma once

#include <array>
#include <cstdint>
#include <list>
#include <map>
#include <span>
#include <vector>

#include "kernels/paged_attention.h"

namespace mantissa {

// Counts the users of the KV cache's blocks, and keeps full blocks in a prefix tree for later requests, as in
// RadixAttention (Zheng and others, 2024). Each block is one node. A block's user also uses all its
// ancestors, and releases them from the leaf up, so the block that has been idle for longest is always a
// leaf.
class BlockPool {
 public:
  explicit BlockPool(int64_t blocks);

  int64_t size() const { return std::ssize(blocks_); }
  int64_t free_blocks() const { return std::ssize(free_); }
  int64_t idle_blocks() const { return std::ssize(idle_); }
  int64_t available() const { return free_blocks() + idle_blocks(); }

  struct Match {
    std::vector<int32_t> blocks;
    int64_t idle = 0;  // how many of them have no user
    // A further block that begins with the next `shared_slots` tokens. Its user would write to it, and so
    // takes a copy.
    int32_t partial = 0, shared_slots = 0;
  };
  // The longest prefix of `tokens` in the tree with this `root`, which is any negative number.
  Match match(int32_t root, std::span<const int32_t> tokens) const;

  // Takes a free block, or else evicts one. One must be available.
  int32_t allocate();
  void use(int32_t block);
  void release(int32_t block);
  // Puts a full block into the tree, below a root or a block. If the tree has those tokens already, the
  // user's block is exchanged for the tree's.
  void share(int32_t parent, std::span<const int32_t> tokens, int32_t& block);

 private:
  using Edge = std::pair<int32_t, std::array<int32_t, kernels::kBlockTokens>>;
  using Tree = std::map<Edge, int32_t>;

  struct Block {
    int64_t users = 0;
    bool is_shared = false;
    Tree::iterator node;
    std::list<int32_t>::iterator idle_place;
  };

  static Edge edge_of(int32_t parent, std::span<const int32_t> tokens);

  std::vector<Block> blocks_;
  std::vector<int32_t> free_;
  std::list<int32_t> idle_;
  Tree tree_;
};

}  // namespace mantissa
