#include <cmath>

#include "autograd/ops.h"
#include "nn/paged_cache.h"
#include "tests/support/instruction_sets.h"
#include "tests/support/reference_formats.h"

namespace mantissa::test {
namespace {

MANTISSA_KERNEL_SUITE(PagedAttention);

// The output of the last of `seen`, which are rows of `qkv`, with each key and value head rounded to
// `format`.
Doubles reference(const Matrix& qkv, const Heads& heads, std::span<const int32_t> seen,
                  const std::string& format) {
  const int64_t all = heads.queries + 2 * heads.keys;
  const Matrix rounded = reference_cast({qkv.rows * all, heads.size, qkv.values}, format, {.amax = 448 * 6});
  Doubles out(heads.query_columns());
  for (int64_t head = 0; head < heads.queries; ++head) {
    const int64_t key_head = heads.queries + head / (heads.queries / heads.keys);
    double total = 0;
    for (const int32_t row : seen) {
      double score = 0;
      for (int64_t i = 0; i < heads.size; ++i)
        score += qkv.at(seen.back(), head * heads.size + i) * rounded.at(row * all + key_head, i);
      const double weight = std::exp(score / std::sqrt(heads.size));
      total += weight;
      for (int64_t i = 0; i < heads.size; ++i)
        out[head * heads.size + i] += weight * rounded.at(row * all + key_head + heads.keys, i);
    }
    for (int64_t i = 0; i < heads.size; ++i) out[head * heads.size + i] /= total;
  }
  return out;
}

// Slots before the trunk's end were filled by an earlier pass, and the tree straddles a tile of keys.
TEST_P(PagedAttention, ADraftTreeSeesItsAncestorsInScatteredBlocks) {
  constexpr int32_t kTrunk = 126;
  const std::vector<int32_t> blocks{7, 2, 9, 0, 5, 1, 8, 3, 6};
  const std::vector<uint64_t> branches{0b1, 0b10, 0b101, 0b1010, 0b11010};
  for (const auto& [cache, format, heads, window] :
       std::initializer_list<std::tuple<const char*, const char*, Heads, int64_t>>{
           {"auto", "fp32", {6, 1, 20}, 0},
           {"bf16", "bf16", {2, 2, 8}, 2},
           {"fp16", "fp16", {1, 1, 16}, 70},
           {"fp8", "e4m3", {2, 1, 24}, 0},
           {"int8", "int8", {2, 2, 40}, 30},
           {"fp4", "nvfp4", {1, 1, 40}, 0}}) {
    SCOPED_TRACE(cache);
    const Tensor qkv = random_tensor({kTrunk + 5, 1, heads.columns()}, 1);
    LayerPages pages(cache_format_named(cache), 10, 1);
    const auto attend = [&, &cache = cache, &heads = heads, &window = window](const Tensor& rows,
                                                                              const auto& add) {
      PagedPass pass(cache_format_named(cache));
      pass.begin_sequence(blocks, kernels::kBlockTokens, 0);
      for (int32_t row = 0; row < rows.rows(); ++row) add(pass, row);
      pass.seal(device());
      return pages.attend(rows, heads, {.window = window}, pass);
    };
    attend(qkv.slice(0, kTrunk), [](PagedPass& pass, int32_t row) { pass.add(row + 1); });
    const Tensor tree =
        attend(qkv.slice(kTrunk, 5), [&](PagedPass& pass, int32_t row) { pass.add(kTrunk, branches[row]); });
    for (int64_t node = 0; node < 5; ++node) {
      std::vector<int32_t> seen;
      for (int32_t slot = 0; slot < kTrunk + 5; ++slot) {
        if (slot < kTrunk || (branches[node] >> (slot - kTrunk) & 1) != 0) seen.push_back(slot);
      }
      EXPECT_TRUE(close(
          tree.slice(node, 1),
          reference(Matrix::of(qkv), heads, std::span(seen).last(window > 0 ? window : seen.size()), format),
          2e-5))
          << node;
    }
    if (on_cuda()) continue;
    const Tensor path =
        attend(index_select(qkv, 0, ids_of({3}, {kTrunk + 1, kTrunk + 3, kTrunk + 4})).value(),
               [](PagedPass& pass, int32_t row) { pass.add(kTrunk + row + 1); });
    EXPECT_TRUE(same_bits(tree.slice(4, 1), path.slice(2, 1)));
  }
}

}  // namespace
}  // namespace mantissa::test
