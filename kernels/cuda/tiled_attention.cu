// Each block keeps one tile of queries in shared memory and loops over the tiles of keys, or the reverse.
// Backward has one kernel for queries and one for keys and values, so no two blocks add to one gradient.
#include "kernels/cuda/tiled_attention.h"

#include <string>

#include "kernels/cuda/combine.h"

namespace mantissa::cuda {
namespace {

using kernels::AttentionOutputs;
using kernels::AttentionSpec;

constexpr int kPatch = 4;  // a thread computes 4 × 4 results of a product
constexpr int kAttentionThreads = 128;

// The query, key or value heads within a tensor of [batch, positions, columns].
struct HeadRows {
  HeadRows(const Tensor& tensor, int64_t column)
      : values(tensor), positions(tensor.shape()[1]), stride(tensor.columns()), first_column(column) {}

  Values values;
  int64_t positions, stride, first_column;
};

struct Problem {
  Problem(const Tensor& qkv, const AttentionSpec& spec, const AttentionOutputs& outputs)
      : queries(qkv, 0),
        keys(qkv, spec.heads.query_columns()),
        values(qkv, spec.heads.query_columns() + spec.heads.key_columns()),
        results(outputs.values, 0),
        log_weights(outputs.log_weights.data<float>()),
        tokens(qkv.shape()[1]),
        query_heads(static_cast<int>(spec.heads.queries)),
        group(static_cast<int>(spec.heads.queries / spec.heads.keys)),
        size(static_cast<int>(spec.heads.size)),
        scale(spec.score_scale()),
        causal(spec.causal),
        key_mask(spec.key_mask.data<float>()),
        first_keys(qkv, spec) {}

  // An odd row length puts a column's elements in different shared-memory banks.
  __host__ __device__ int head_stride() const { return static_cast<int>(round_up(size, kPatch)) + 1; }

  __device__ bool sees(int64_t sequence, int64_t query, int64_t key) const {
    return query < tokens && key < tokens && (!causal || key <= query) &&
           key >= first_keys.of(sequence, query) &&
           (key_mask == nullptr || key_mask[sequence * tokens + key] != 0);
  }
  // The start of the first tile of keys that a tile of queries sees.
  __device__ int64_t first_key_seen(int64_t sequence, int64_t first_query) const {
    return first_keys.earliest(sequence, first_query, first_query + tile) / tile * tile;
  }
  __device__ int64_t keys_seen(int64_t first_query) const {
    return causal ? smaller(tokens, first_query + tile) : tokens;
  }

  HeadRows queries, keys, values, results;
  float* log_weights;
  int64_t tokens;
  int query_heads, group, size;
  float scale;
  bool causal;
  const float* key_mask;
  kernels::FirstKeys first_keys;
  int tile = 0;
};

// A matrix in shared memory.
struct Tile {
  __device__ float& operator()(int row, int column) const {
    return floats[row * row_stride + column * column_stride];
  }
  __device__ Tile turned() const { return {floats, column_stride, row_stride}; }

  float* floats;
  int row_stride, column_stride;
};

// One block's position in the problem, and its shared memory. What a method writes is complete only after the
// next barrier.
class Workspace {
 public:
  __device__ Workspace(const Problem& problem, int heads) : problem_(problem), tile_(problem.tile) {
    const auto tiles = static_cast<uint32_t>(ceil_div(problem.tokens, tile_));
    first = int64_t{blockIdx.x % tiles} * tile_;
    head = static_cast<int>(blockIdx.x / tiles % heads);
    sequence = blockIdx.x / tiles / heads;
  }

  __device__ Tile head_tile() { return take(problem_.head_stride()); }
  __device__ Tile score_tile() { return take(tile_ + 1); }
  __device__ float* per_row() { return take(1).floats; }

  // Loads a head's rows from `from` on into a tile. Rows from `end` on and padding columns become zero.
  __device__ void read(const HeadRows& rows, int of_head, int64_t from, int64_t end, const Tile& to) const {
    for_packs([&](int row, int column) {
      const Pack pack = rows.values.load(index(rows, of_head, from + row) + column,
                                         from + row < end ? count_from(column, problem_.size) : 0);
      unrolled([&](int i) {
        if (column + i < to.row_stride) to(row, column + i) = pack[i];
      });
    });
  }

  __device__ void clear(const Tile& sums) const {
    for (int i = static_cast<int>(threadIdx.x); i < tile_ * sums.row_stride; i += kAttentionThreads)
      sums.floats[i] = 0;
  }

  template <class Factor>
  __device__ void write(const Tile& from, const Factor& factor, const HeadRows& rows) const {
    for_packs([&](int row, int column) {
      const int count = first + row < problem_.tokens ? count_from(column, problem_.size) : 0;
      rows.values.store(index(rows, head, first + row) + column, count,
                        pack_of([&](int i) { return i < count ? from(row, column + i) * factor(row) : 0; }));
    });
  }

  // Calls `use(i, j, a[i] · b[j])` for rows of two head tiles. A pair (i, j) always goes to the same thread.
  template <class Use>
  __device__ void dot_rows(const Tile& a, const Tile& b, const Use& use) const {
    multiply(a, b.turned(), tile_, problem_.size, use);
  }

  // Calls `use(i, column, value)` for the product of a score tile and a head tile.
  template <class Use>
  __device__ void mix(const Tile& weights, const Tile& rows, const Use& use) const {
    multiply(weights, rows, problem_.head_stride() - 1, tile_, use);
  }

  __device__ int64_t statistic(int of_head, int64_t query) const {
    return (sequence * problem_.query_heads + of_head) * problem_.tokens + query;
  }

  int64_t sequence, first;
  int head;

 private:
  __device__ Tile take(int stride) {
    const Tile taken{free_, stride, 1};
    free_ += tile_ * stride;
    return taken;
  }

  __device__ int64_t index(const HeadRows& rows, int of_head, int64_t position) const {
    return (sequence * rows.positions + position) * rows.stride + rows.first_column + of_head * problem_.size;
  }

  template <class Body>
  __device__ void for_packs(const Body& body) const {
    const int packs = (problem_.size + kPack - 1) / kPack;
    for (int i = static_cast<int>(threadIdx.x); i < tile_ * packs; i += kAttentionThreads)
      body(i / packs, i % packs * kPack);
  }

  template <class Use>
  __device__ void multiply(const Tile& a, const Tile& b, int columns, int depth, const Use& use) const {
    const int down = tile_ / kPatch;
    const int across = columns / kPatch;
    for (int patch = static_cast<int>(threadIdx.x); patch < down * across; patch += kAttentionThreads) {
      const auto row = [&](int r) { return patch / across + r * down; };
      const auto column = [&](int c) { return patch % across + c * across; };
      std::array<std::array<float, kPatch>, kPatch> sums{};
      for (int k = 0; k < depth; ++k) {
        unrolled<kPatch>([&](int r) {
          unrolled<kPatch>([&](int c) { sums[r][c] = fmaf(a(row(r), k), b(k, column(c)), sums[r][c]); });
        });
      }
      unrolled<kPatch>([&](int r) { unrolled<kPatch>([&](int c) { use(row(r), column(c), sums[r][c]); }); });
    }
  }

  const Problem& problem_;
  int tile_;
  float* free_ = shared_floats();
};

__global__ void __launch_bounds__(kAttentionThreads) forward_kernel(const __grid_constant__ Problem p) {
  Workspace work(p, p.query_heads);
  const Tile queries = work.head_tile(), keys = work.head_tile(), values = work.head_tile(),
             sums = work.head_tile();
  const Tile scores = work.score_tile();
  float* const per_query = work.per_row();
  const int own = static_cast<int>(threadIdx.x);  // the query whose softmax state this thread keeps
  float peak = -kLargestFloat;
  float total = 0;
  work.read(p.queries, work.head, work.first, p.tokens, queries);
  work.clear(sums);
  for (int64_t first_key = p.first_key_seen(work.sequence, work.first); first_key < p.keys_seen(work.first);
       first_key += p.tile) {
    work.read(p.keys, work.head / p.group, first_key, p.tokens, keys);
    work.read(p.values, work.head / p.group, first_key, p.tokens, values);
    __syncthreads();
    work.dot_rows(queries, keys, [&](int i, int j, float dot) {
      scores(i, j) =
          p.sees(work.sequence, work.first + i, first_key + j) ? dot * p.scale : -float_of(kInfinityBits);
    });
    __syncthreads();
    if (own < p.tile) {
      const float earlier = peak;
      for (int j = 0; j < p.tile; ++j) peak = fmaxf(peak, scores(own, j));
      total *= per_query[own] = expf(earlier - peak);
      for (int j = 0; j < p.tile; ++j) total += scores(own, j) = expf(scores(own, j) - peak);
    }
    __syncthreads();
    work.mix(scores, values,
             [&](int i, int c, float mixed) { sums(i, c) = fmaf(sums(i, c), per_query[i], mixed); });
    __syncthreads();
  }
  if (own < p.tile && work.first + own < p.tokens) {
    if (p.key_mask != nullptr && total == 0) total = 1;  // the query sees no key
    per_query[own] = 1 / total;
    p.log_weights[work.statistic(work.head, work.first + own)] = peak + logf(total);
  }
  __syncthreads();
  work.write(
      sums, [&](int i) { return per_query[i]; }, p.results);
}

struct Gradients {
  HeadRows given, at_queries, at_keys, at_values;
  float* expected;  // for each query, the dot product of its output and that output's gradient
};

// The tiles that both backward kernels need, and the step that they share.
struct BackwardTiles {
  __device__ explicit BackwardTiles(Workspace& work)
      : queries(work.head_tile()),
        given(work.head_tile()),
        keys(work.head_tile()),
        values(work.head_tile()),
        weights(work.score_tile()),
        at_scores(work.score_tile()) {}

  __device__ void differentiate(const Problem& p, const Workspace& work, const float* expected, int head,
                                int64_t first_query, int64_t first_key) const {
    const int64_t statistics = work.statistic(head, first_query);
    __syncthreads();
    work.dot_rows(queries, keys, [&](int i, int j, float dot) {
      weights(i, j) = p.sees(work.sequence, first_query + i, first_key + j)
                          ? expf(dot * p.scale - p.log_weights[statistics + i])
                          : 0;
    });
    work.dot_rows(given, values, [&](int i, int j, float dot) {
      at_scores(i, j) = p.sees(work.sequence, first_query + i, first_key + j)
                            ? weights(i, j) * (dot - expected[statistics + i])
                            : 0;
    });
    __syncthreads();
  }

  Tile queries, given, keys, values, weights, at_scores;
};

__global__ void __launch_bounds__(kAttentionThreads)
    query_gradient_kernel(const __grid_constant__ Problem p, const __grid_constant__ Gradients g) {
  Workspace work(p, p.query_heads);
  const BackwardTiles tiles(work);
  const Tile sums = work.head_tile();
  work.read(p.queries, work.head, work.first, p.tokens, tiles.queries);
  work.read(g.given, work.head, work.first, p.tokens, tiles.given);
  work.read(p.results, work.head, work.first, p.tokens, sums);
  __syncthreads();
  if (const int own = static_cast<int>(threadIdx.x); own < p.tile && work.first + own < p.tokens) {
    float expected = 0;
    for (int c = 0; c < p.size; ++c) expected = fmaf(tiles.given(own, c), sums(own, c), expected);
    g.expected[work.statistic(work.head, work.first + own)] = expected;
  }
  __syncthreads();
  work.clear(sums);
  for (int64_t first_key = p.first_key_seen(work.sequence, work.first); first_key < p.keys_seen(work.first);
       first_key += p.tile) {
    work.read(p.keys, work.head / p.group, first_key, p.tokens, tiles.keys);
    work.read(p.values, work.head / p.group, first_key, p.tokens, tiles.values);
    tiles.differentiate(p, work, g.expected, work.head, work.first, first_key);
    work.mix(tiles.at_scores, tiles.keys, [&](int i, int c, float mixed) { sums(i, c) += mixed; });
    __syncthreads();
  }
  work.write(
      sums, [&](int) { return p.scale; }, g.at_queries);
}

__global__ void __launch_bounds__(kAttentionThreads)
    key_gradient_kernel(const __grid_constant__ Problem p, const __grid_constant__ Gradients g) {
  Workspace work(p, p.query_heads / p.group);
  const BackwardTiles tiles(work);
  const Tile at_keys = work.head_tile(), at_values = work.head_tile();
  work.read(p.keys, work.head, work.first, p.tokens, tiles.keys);
  work.read(p.values, work.head, work.first, p.tokens, tiles.values);
  work.clear(at_keys);
  work.clear(at_values);
  for (int head = work.head * p.group; head < (work.head + 1) * p.group; ++head) {
    for (int64_t first_query = p.causal ? work.first : 0; first_query < p.tokens; first_query += p.tile) {
      if (p.first_key_seen(work.sequence, first_query) > work.first) continue;
      work.read(p.queries, head, first_query, p.tokens, tiles.queries);
      work.read(g.given, head, first_query, p.tokens, tiles.given);
      tiles.differentiate(p, work, g.expected, head, first_query, work.first);
      work.mix(tiles.weights.turned(), tiles.given,
               [&](int j, int c, float mixed) { at_values(j, c) += mixed; });
      work.mix(tiles.at_scores.turned(), tiles.queries,
               [&](int j, int c, float mixed) { at_keys(j, c) += mixed; });
      __syncthreads();
    }
  }
  work.write(
      at_keys, [&](int) { return p.scale; }, g.at_keys);
  work.write(
      at_values, [](int) { return 1.0F; }, g.at_values);
}

struct TileCounts {
  int of_heads, of_scores;
};

// Launches `kernel` with the largest tile that leaves shared memory for two blocks on a large multiprocessor.
template <class Kernel, class... Others>
void launch_tiled(Kernel kernel, int64_t all_heads, TileCounts counts, Problem problem,
                  const Others&... others) {
  const int64_t room = smaller<int64_t>(gpu().shared_bytes, 110 << 10);
  for (problem.tile = 64; problem.tile >= kPatch; problem.tile /= 2) {
    const int64_t bytes =
        int64_t{sizeof(float)} * problem.tile *
        (counts.of_heads * problem.head_stride() + counts.of_scores * (problem.tile + 1) + 1);
    if (bytes > room || (problem.tile / 2 >= problem.tokens && problem.tile > 16)) continue;
    return launch(kernel, {all_heads * ceil_div(problem.tokens, problem.tile), kAttentionThreads, bytes},
                  problem, others...);
  }
  throw Error("attention: heads of size " + std::to_string(problem.size) +
              with_settings(" are too large for a GPU; use more `heads`"));
}

}  // namespace

void tiled_attention(const Tensor& qkv, const AttentionSpec& spec, const AttentionOutputs& out) {
  launch_tiled(forward_kernel, qkv.shape()[0] * spec.heads.queries, {4, 1}, Problem(qkv, spec, out));
}

void tiled_attention_backward(const Tensor& qkv, const AttentionOutputs& kept, const Tensor& gradient,
                              const AttentionSpec& spec, const Tensor& out) {
  const Heads& heads = spec.heads;
  const Problem problem(qkv, spec, kept);
  const Tensor expected = Tensor::empty(kept.log_weights.shape(), DType::fp32, Device::cuda);
  const Gradients gradients{{gradient, 0},
                            {out, 0},
                            {out, heads.query_columns()},
                            {out, heads.query_columns() + heads.key_columns()},
                            expected.data<float>()};
  launch_tiled(query_gradient_kernel, qkv.shape()[0] * heads.queries, {5, 2}, problem, gradients);
  launch_tiled(key_gradient_kernel, qkv.shape()[0] * heads.keys, {6, 2}, problem, gradients);
}

}  // namespace mantissa::cuda
