// Scores are computed for one block of queries at a time, laid out as [keys, queries]. Each query has its own
// SIMD lane, so the softmax needs no sums across lanes, and memory is linear in the context length.

#include "kernels/attention.h"

#include <cmath>
#include <limits>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/attention.cpp"
#include <hwy/foreach_target.h>

#include "kernels/cpu/math-inl.h"
#include "kernels/cpu/multiply-inl.h"

HWY_BEFORE_NAMESPACE();
namespace mantissa::cpu::HWY_NAMESPACE {
namespace {

using kernels::AttentionSpec;

constexpr int kQueryVectors = 2;
constexpr int64_t kQueries = kQueryVectors * kLanes;
constexpr float kMinusInfinity = -std::numeric_limits<float>::infinity();

// The rows of one head of one sequence, one row per token.
struct HeadRows {
  Values first;
  int64_t stride;

  HeadRows(const Tensor& tensor, int64_t sequence, int64_t column)
      : first(Values(tensor) + (sequence * tensor.shape()[1] * tensor.columns() + column)),
        stride(tensor.columns()) {}
};

// The queries that are taken together, and the range of keys that any of them sees. Their scores start with
// the first of those keys.
struct QueryBlock {
  int64_t sequence, first, queries, first_key, keys;
};

// The steps that forward and backward share. Matrices in scratch memory have `width` floats per row: the head
// size, rounded up to whole vectors.
class HeadMath {
 public:
  HeadMath(const Tensor& qkv, const AttentionSpec& spec)
      : size(spec.heads.size),
        width(round_up(size, kLanes)),
        tokens(qkv.shape()[1]),
        scale(spec.score_scale()),
        causal_(spec.causal),
        is_masked_(spec.is_masked()),
        key_mask_(spec.key_mask.data<float>()),
        first_keys_(qkv, spec) {}

  void read(const HeadRows rows, int64_t first, int64_t count, float factor, float* out) const {
    for (int64_t row = 0; row < count; ++row) {
      for_lanes(size, [&](int64_t i, auto lanes) MANTISSA_INLINE {
        store(rows.first.load((first + row) * rows.stride + i, lanes) * splat(factor), out + row * width + i);
      });
    }
  }

  // Copies the rows of one block of queries to `out`, padded with zero rows, and also to `transposed`.
  void read_block(const HeadRows& rows, int64_t first, float factor, float* out, float* transposed) const {
    const int64_t count = queries_from(first);
    read(rows, first, count, factor, out);
    std::fill(out + count * width, out + kQueries * width, 0.0F);
    for (int64_t row = 0; row < kQueries; row += kLanes) {
      transpose_rows(out + row * width, width, width, transposed + row, kQueries);
    }
  }

  template <class Factor>
  void write(const float* values, int64_t first, int64_t count, const Factor& factor,
             const HeadRows rows) const {
    for (int64_t row = 0; row < count; ++row) {
      const Floats by = splat(factor(row));
      for_lanes(size, [&](int64_t i, auto lanes) MANTISSA_INLINE {
        rows.first.store((first + row) * rows.stride + i, load(values + row * width + i) * by, lanes);
      });
    }
  }

  int64_t queries_from(int64_t first) const { return std::min(kQueries, tokens - first); }
  QueryBlock block_at(int64_t sequence, int64_t first) const {
    const int64_t queries = queries_from(first),
                  first_key = first_keys_.earliest(sequence, first, first + queries);
    return {sequence, first, queries, first_key, (causal_ ? first + queries : tokens) - first_key};
  }

  // Computes out[keys, queries] = by_key[keys, size] × transposed[size, queries].
  void dot_with_block(const float* by_key, const float* transposed, const QueryBlock& block,
                      float* out) const {
    multiply_into<Sums::replace>({by_key + block.first_key * width, width, 1, transposed, kQueries, size},
                                 block.keys, kQueries, out, kQueries);
  }

  // Sets to minus infinity the scores of keys that are padding, too early or in the future.
  void hide(float* scores, const QueryBlock& block) const {
    for (int64_t key = 0; key_mask_ != nullptr && key < block.keys; ++key) {
      if (key_mask_[block.sequence * tokens + block.first_key + key] == 0)
        std::fill_n(scores + key * kQueries, kQueries, kMinusInfinity);
    }
    for (int64_t query = 0; is_masked_ && query < block.queries; ++query) {
      for (int64_t key = first_keys_.of(block.sequence, block.first + query) - block.first_key; key-- > 0;)
        scores[key * kQueries + query] = kMinusInfinity;
    }
    for (int64_t ahead = 1; causal_ && ahead < block.queries; ++ahead) {
      float* row = scores + (block.keys - block.queries + ahead) * kQueries;
      for (int64_t i = 0; i < kQueries; i += kLanes) {
        const auto hidden = hn::Iota(kFloats, i) < splat(static_cast<float>(ahead));
        store(hn::IfThenElse(hidden, splat(kMinusInfinity), load(row + i)), row + i);
      }
    }
  }

  // Computes out[queries, size] = transpose(weights[keys, queries]) × by_key[keys, size].
  void mix_keys(const float* weights, const float* by_key, const QueryBlock& block, float* out) const {
    multiply_into<Sums::replace>({weights, 1, kQueries, by_key + block.first_key * width, width, block.keys},
                                 block.queries, width, out, width);
  }

  // Computes out[keys, size] += weights[keys, queries] × by_query[queries, size].
  void mix_queries(const float* weights, const float* by_query, const QueryBlock& block, float* out) const {
    multiply_into<Sums::add>({weights, kQueries, 1, by_query, width, block.queries}, block.keys, width,
                             out + block.first_key * width, width);
  }

  const int64_t size, width, tokens;
  const float scale;

 private:
  bool causal_, is_masked_;
  const float* key_mask_;
  kernels::FirstKeys first_keys_;
};

// Replaces the scores by unnormalised softmax weights, and returns each query's denominator. Writes each
// query's log-sum-exp to `log_weights`. With a key mask a query may see no key, and its weights are then
// zero.
std::array<float, kQueries> exponentiate(float* scores, int64_t keys, int64_t queries, bool masked,
                                         float* log_weights) {
  std::array<float, kQueries> peaks;
  std::array<float, kQueries> totals;
  for (int64_t i = 0; i < kQueries; i += kLanes) {
    Floats peak = load(scores + i);
    for (int64_t key = 1; key < keys; ++key) peak = hn::Max(peak, load(scores + key * kQueries + i));
    if (masked) peak = hn::IfThenZeroElse(peak == splat(kMinusInfinity), peak);
    Floats total = zeros();
    for (float* score = scores + i; score < scores + keys * kQueries; score += kQueries) {
      const Floats weight = decay(load(score) - peak);
      store(weight, score);
      total = total + weight;
    }
    store(peak, &peaks[i]);
    store(hn::IfThenElse(total == zeros(), splat(1), total), &totals[i]);
  }
  for (int64_t query = 0; query < queries; ++query)
    log_weights[query] = peaks[query] + std::log(totals[query]);
  return totals;
}

// Replaces the scores by softmax weights, and the weights' gradients by the scores' gradients.
void differentiate_softmax(float* scores, float* gradients, int64_t keys, int64_t queries,
                           float* log_weights) {
  for (int64_t i = 0; i < kQueries; i += kLanes) {
    const Floats log_weight = Values(log_weights).load(i, std::clamp<int64_t>(queries - i, 0, kLanes));
    Floats expected = zeros();
    for (int64_t at = i; at < keys * kQueries; at += kQueries) {
      const Floats weight = decay(load(scores + at) - log_weight);
      store(weight, scores + at);
      expected = hn::MulAdd(weight, load(gradients + at), expected);
    }
    for (int64_t at = i; at < keys * kQueries; at += kQueries) {
      store(load(scores + at) * (load(gradients + at) - expected), gradients + at);
    }
  }
}

class Attention final : public kernels::AttentionKernels {
 public:
  void forward(const Tensor& qkv, const AttentionSpec& spec,
               const kernels::AttentionOutputs& out) const override {
    const Heads& heads = spec.heads;
    const HeadMath math(qkv, spec);
    parallel_for(qkv.shape()[0] * heads.queries, [&](int64_t task) {
      const int64_t sequence = task / heads.queries;
      const int64_t head = task % heads.queries;
      const int64_t key_column = heads.query_columns() + head / (heads.queries / heads.keys) * heads.size;
      const int64_t all = math.tokens * math.width;
      const int64_t few = kQueries * math.width;
      const auto [keys, values, block, transposed, scores] =
          scratch(all, all, few, few, math.tokens * kQueries);
      math.read({qkv, sequence, key_column}, 0, math.tokens, 1, keys);
      math.read({qkv, sequence, key_column + heads.key_columns()}, 0, math.tokens, 1, values);
      for (int64_t first = 0; first < math.tokens; first += kQueries) {
        const QueryBlock part = math.block_at(sequence, first);
        math.read_block({qkv, sequence, head * heads.size}, first, math.scale, block, transposed);
        math.dot_with_block(keys, transposed, part, scores);
        math.hide(scores, part);
        const auto totals = exponentiate(scores, part.keys, part.queries, spec.key_mask.defined(),
                                         out.log_weights.data<float>() + task * math.tokens + first);
        math.mix_keys(scores, values, part, block);
        math.write(block, first, part.queries, [&](int64_t query) { return 1 / totals[query]; },
                   {out.values, sequence, head * heads.size});
      }
    });
  }

  bool backward_reads_values() const override { return false; }

  std::string path(const Shape& /*sequences*/, DType /*dtype*/,
                   const AttentionSpec& /*spec*/) const override {
    return "our kernel, in FP32";
  }

  // Each task takes one key head and all its query heads, so that no two tasks add to the same gradient.
  void backward(const Tensor& qkv, const kernels::AttentionOutputs& kept, const Tensor& gradient,
                const AttentionSpec& spec, const Tensor& out) const override {
    const Heads& heads = spec.heads;
    const HeadMath math(qkv, spec);
    const int64_t group = heads.queries / heads.keys;
    parallel_for(qkv.shape()[0] * heads.keys, [&](int64_t task) {
      const int64_t sequence = task / heads.keys;
      const int64_t key_column = heads.query_columns() + task % heads.keys * heads.size;
      const int64_t value_column = key_column + heads.key_columns();
      const int64_t all = math.tokens * math.width;
      const int64_t few = kQueries * math.width;
      const auto [keys, values, at_keys, at_values, queries, upstream, transposed, weights, at_scores] =
          scratch(all, all, all, all, few, few, few, math.tokens * kQueries, math.tokens * kQueries);
      math.read({qkv, sequence, key_column}, 0, math.tokens, 1, keys);
      math.read({qkv, sequence, value_column}, 0, math.tokens, 1, values);
      for (float* sums : {at_keys, at_values}) std::fill_n(sums, all, 0.0F);
      for (int64_t head = task * group; head < (task + 1) * group; ++head) {
        const int64_t column = head % heads.queries * heads.size;
        for (int64_t first = 0; first < math.tokens; first += kQueries) {
          const QueryBlock part = math.block_at(sequence, first);
          math.read_block({qkv, sequence, column}, first, math.scale, queries, transposed);
          math.dot_with_block(keys, transposed, part, weights);
          math.hide(weights, part);
          math.read_block({gradient, sequence, column}, first, 1, upstream, transposed);
          math.dot_with_block(values, transposed, part, at_scores);
          differentiate_softmax(weights, at_scores, part.keys, part.queries,
                                kept.log_weights.data<float>() + head * math.tokens + first);
          math.mix_queries(weights, upstream, part, at_values);
          math.mix_queries(at_scores, queries, part, at_keys);
          math.mix_keys(at_scores, keys, part, queries);
          math.write(queries, first, part.queries, [&](int64_t) { return math.scale; },
                     {out, sequence, column});
        }
      }
      const auto unscaled = [](int64_t) { return 1.0F; };
      math.write(at_keys, 0, math.tokens, unscaled, {out, sequence, key_column});
      math.write(at_values, 0, math.tokens, unscaled, {out, sequence, value_column});
    });
  }

  void rotate(const Tensor& qkv, const Heads& heads, const Tensor& cos_sin, bool inverse,
              const Tensor& out) const override {
    const int64_t columns = heads.columns();
    const int64_t rotated = heads.query_columns() + heads.key_columns();
    const int64_t half = heads.size / 2;
    const int64_t tokens = qkv.shape()[1];
    parallel_ranges(qkv.rows(), rows_per_task(columns), [&, half](int64_t first, int64_t last) {
      const Floats direction = splat(inverse ? -1 : 1);
      for (int64_t row = first; row < last; ++row) {
        const Values from = Values(qkv) + row * columns;
        const Values to = Values(out) + row * columns;
        const float* turn = cos_sin.data<float>() + row % tokens * heads.size;
        for (int64_t head = 0; head < rotated; head += heads.size) {
          for_lanes(half, [&](int64_t i, auto count) MANTISSA_INLINE {
            const Floats cosine = load(turn + i);
            const Floats sine = load(turn + half + i) * direction;
            const Floats x = from.load(head + i);
            const Floats y = from.load(head + half + i);
            to.store(head + i, hn::NegMulAdd(y, sine, x * cosine), count);
            to.store(head + half + i, hn::MulAdd(x, sine, y * cosine), count);
          });
        }
        for_lanes(columns - rotated, [&](int64_t i, auto count) MANTISSA_INLINE {
          to.store(rotated + i, from.load(rotated + i), count);
        });
      }
    });
  }
};

}  // namespace

MANTISSA_IMPLEMENT(AttentionKernels, Attention)

}  // namespace mantissa::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
MANTISSA_DISPATCH(AttentionKernels)
#endif
