#include "kernels/attention.h"

#include <cmath>

#include "autograd/layer_ops.h"
#include "autograd/ops.h"
#include "autograd/tape.h"
#include "kernels/elementwise.h"
#include "kernels/layout.h"
#include "nn/kv_cache.h"
#include "nn/layer_cache.h"
#include "tests/support/expectations.h"
#include "tests/support/instruction_sets.h"

namespace mantissa::test {
namespace {

MANTISSA_KERNEL_SUITE(Attention);

// Reference attention and its gradient, computed by the textbook formulas one query at a time.
struct PlainAttention {
  PlainAttention(const Tensor& input, const Tensor& gradient, const Heads& heads, bool causal,
                 const AttentionOptions& options = {})
      : scale(options.scale.value_or(1 / std::sqrt(heads.size))),
        qkv(doubles(input)),
        upstream(doubles(gradient)),
        values(upstream.size()),
        at_qkv(qkv.size()) {
    const int64_t tokens = input.shape()[1];
    const Doubles starts = options.document_starts.defined() ? doubles(options.document_starts) : Doubles();
    for (int64_t row = 0; row < input.rows(); ++row) {
      for (int64_t head = 0; head < heads.queries; ++head) {
        int64_t first = starts.empty() ? 0 : std::llround(starts[row]);
        if (options.window > 0) first = std::max(first, row % tokens + 1 - options.window);
        attend(heads, row, head, row - row % tokens + first, (causal ? row % tokens + 1 : tokens) - first);
      }
    }
  }

  void attend(const Heads& heads, int64_t row, int64_t head, int64_t first_row, int64_t seen) {
    const int64_t query = row * heads.columns() + head * heads.size;
    const int64_t out = row * heads.query_columns() + head * heads.size;
    const auto key = [&](int64_t j) {
      return (first_row + j) * heads.columns() + heads.query_columns() +
             head * heads.keys / heads.queries * heads.size;
    };
    const auto value = [&](int64_t j) { return key(j) + heads.key_columns(); };
    Doubles weights(seen);
    Doubles at_weights(seen);
    double total = 0;
    double expected = 0;
    for (int64_t j = 0; j < seen; ++j) {
      for (int64_t i = 0; i < heads.size; ++i) {
        weights[j] += qkv[query + i] * qkv[key(j) + i] * scale;
        at_weights[j] += upstream[out + i] * qkv[value(j) + i];
      }
      total += weights[j] = std::exp(weights[j]);
      expected += weights[j] * at_weights[j];
    }
    for (int64_t j = 0; j < seen; ++j) {
      const double weight = weights[j] / total;
      const double at_score = weight * (at_weights[j] - expected / total) * scale;
      for (int64_t i = 0; i < heads.size; ++i) {
        values[out + i] += weight * qkv[value(j) + i];
        at_qkv[value(j) + i] += weight * upstream[out + i];
        at_qkv[query + i] += at_score * qkv[key(j) + i];
        at_qkv[key(j) + i] += at_score * qkv[query + i];
      }
    }
  }

  double scale;
  Doubles qkv, upstream, values, at_qkv;
};

TEST_P(Attention, MatchesTheTextbookForwardAndBackward) {
  for (const auto& [heads, tokens] :
       {std::pair{Heads{1, 1, 1}, 1}, {Heads{4, 2, 6}, 7}, {Heads{3, 1, 32}, 33}, {Heads{2, 2, 80}, 130}}) {
    for (const auto& [causal, dtype] :
         {std::pair{true, DType::fp32}, {false, DType::fp32}, {true, DType::bf16}, {false, DType::fp16}}) {
      SCOPED_TRACE(testing::Message() << tokens << " tokens, " << name_of(dtype) << ", causal " << causal);
      const Tensor qkv = random_tensor({2, tokens, heads.columns()}, 1, dtype);
      const Tensor gradient = random_tensor({2, tokens, heads.query_columns()}, 2, dtype);
      const PlainAttention expected(qkv, gradient, heads, causal);
      const auto out = kernels::attention(qkv, {heads, causal});
      // A GPU needs a wider tolerance: its backward starts from the rounded outputs, and tensor cores also
      // round the attention weights.
      const double tolerance = tolerance_of(dtype) * (on_cuda() && dtype != DType::fp32 ? 3 : 1);
      EXPECT_TRUE(close(out.values, expected.values, tolerance));
      EXPECT_TRUE(close(kernels::attention_backward(qkv, out, gradient, {heads, causal}), expected.at_qkv,
                        tolerance));
    }
  }
}

// The sequence spans several tiles of keys, whose contributions to a gradient a library might add in any
// order.
TEST_P(Attention, BackwardRepeatsItsBits) {
  const kernels::AttentionSpec spec{Heads{2, 1, 16}};
  const Tensor qkv = random_tensor({1, 520, spec.heads.columns()}, 1, DType::bf16);
  const Tensor gradient = random_tensor({1, 520, spec.heads.query_columns()}, 2, DType::bf16);
  const auto out = kernels::attention(qkv, spec);
  EXPECT_TRUE(same_bits(kernels::attention_backward(qkv, out, gradient, spec),
                        kernels::attention_backward(qkv, out, gradient, spec)));
}

TEST_P(Attention, WithAKeyMaskEqualsAttentionWithoutThePaddedTokens) {
  constexpr int64_t kTokens = 70;
  const Heads heads{2, 1, 8};
  // The first sequence is all padding. The second has some in front, in the middle and at its end.
  std::vector<int32_t> mask(2 * kTokens), kept;
  for (int32_t token = 3; token < kTokens - 2; token += token % 5 == 0 ? 2 : 1) {
    mask[kTokens + token] = 1;
    kept.push_back(kTokens + token);
  }
  const Tensor rows = ids_of({std::ssize(kept)}, kept);
  const auto real_tokens = [&](const Var& x) {
    return reshape(index_select(reshape(x, {2 * kTokens, x.shape()[-1]}), 0, rows),
                   {1, rows.elements(), x.shape()[-1]});
  };
  const Tensor upstream = random_tensor({1, rows.elements(), heads.query_columns()}, 2);
  for (const bool causal : {true, false}) {
    Tape tape;
    const Var qkv = Var::leaf(random_tensor({2, kTokens, heads.columns()}, 1));
    const Var out = attention(qkv, heads, {.causal = causal, .key_mask = ids_of({2, kTokens}, mask)});
    const Var real = real_tokens(out);
    const Var padding = slice(out, 0, 0, 1);
    tape.backward(sum(real * upstream) + sum(padding));
    const PlainAttention expected(real_tokens(qkv.value()).value(), upstream, heads, causal);
    EXPECT_TRUE(close(real.value(), expected.values, 1e-5));
    EXPECT_EQ(doubles(padding.value()), Doubles(padding.value().elements()));
    EXPECT_TRUE(close(real_tokens(qkv.gradient()).value(), expected.at_qkv, 1e-5));
    EXPECT_EQ(sum(abs(where(ids_of({2, kTokens, 1}, mask), zeros({}), qkv.gradient()))).value().item(), 0);
  }
  EXPECT_TRUE(fails_with({"key mask", "[1, 2]"}, [&] {
    attention(zeros({1, 2, heads.columns()}), heads, {.key_mask = zeros({2})});
  }));
}

TEST_P(Attention, HugeScoresDoNotOverflow) {
  const Tensor qkv = tensor_of({1, 2, 3}, {100, 100, 5, 100, 200, 7});
  EXPECT_EQ(doubles(kernels::attention(qkv, {Heads{1, 1, 1}}).values), (Doubles{5, 7}));
}

TEST_P(Attention, VeryLowScoresGiveAFiniteGradient) {
  const Heads heads{1, 1, 16};
  for (const int64_t tokens : {64, 192}) {
    std::vector<float> values(tokens * heads.columns(), 5);
    for (int64_t token = 0; token < tokens; ++token)
      std::fill_n(&values[token * heads.columns()], heads.size, -5);
    const Tensor qkv = kernels::converted(tensor_of({1, tokens, heads.columns()}, values), DType::bf16);
    const Tensor gradient = random_tensor({1, tokens, heads.size}, 1, DType::bf16);
    const auto out = kernels::attention(qkv, {heads, false});
    EXPECT_TRUE(close(kernels::attention_backward(qkv, out, gradient, {heads, false}),
                      PlainAttention(qkv, gradient, heads, false).at_qkv, 0.05));
  }
}

TEST_P(Attention, RotationTurnsQueriesAndKeysButNotValues) {
  const Heads heads{2, 1, 38};
  const Tensor qkv = random_tensor({2, 3, heads.columns()}, 1);
  const Tensor cos_sin = random_tensor({3, heads.size}, 2);
  const Doubles x = doubles(qkv);
  const Doubles table = doubles(cos_sin);
  Doubles expected = x;
  for (int64_t row = 0; row < 6; ++row) {
    for (int64_t pair = 0; pair < int64_t{3} * 19; ++pair) {
      const int64_t at = row * heads.columns() + pair / 19 * 38 + pair % 19;
      const double cosine = table[row % 3 * 38 + pair % 19];
      const double sine = table[row % 3 * 38 + 19 + pair % 19];
      expected[at] = x[at] * cosine - x[at + 19] * sine;
      expected[at + 19] = x[at + 19] * cosine + x[at] * sine;
    }
  }
  EXPECT_TRUE(close(kernels::rotate(qkv, heads, cos_sin, false), expected, 1e-6));
}

TEST_P(Attention, TakesAScaleAWindowAndDocumentStarts) {
  constexpr int64_t kTokens = 70;
  const Heads heads{2, 1, 16};
  std::vector<int32_t> starts(2 * kTokens);
  for (int32_t token = 0; token < kTokens; ++token)
    starts[kTokens + token] = token < 3 ? 0 : (token < 67 ? 3 : 67);
  const Tensor documents = ids_of({2, kTokens}, starts);
  for (const AttentionOptions& options : {AttentionOptions{.scale = 0.1F},
                                          {.window = 1},
                                          {.window = 37},
                                          {.document_starts = documents},
                                          {.scale = 0.4F, .window = 5, .document_starts = documents}}) {
    for (const DType dtype : {DType::fp32, DType::bf16}) {
      const Tensor gradient = random_tensor({2, kTokens, heads.query_columns()}, 2, dtype);
      Tape tape;
      const Var qkv = Var::leaf(random_tensor({2, kTokens, heads.columns()}, 1, dtype));
      const PlainAttention expected(qkv.value(), gradient, heads, true, options);
      const Var out = attention(qkv, heads, options);
      tape.backward(out, gradient);
      EXPECT_TRUE(close(out.value(), expected.values, 3 * tolerance_of(dtype))) << options.window;
      EXPECT_TRUE(close(qkv.gradient(), expected.at_qkv, 3 * tolerance_of(dtype))) << options.window;
    }
  }
  EXPECT_EQ(
      kernels::attention_path({2, kTokens}, DType::bf16, {.heads = heads, .window = 37}, device()) == "cuDNN",
      on_cuda());
  EXPECT_TRUE(fails_with({"causal"}, [&] {
    attention(blank({1, 2, heads.columns()}), heads, {.causal = false, .window = 2});
  }));
}

// A score that is computed and then hidden would still spread a NaN, through its weight of zero.
TEST_P(Attention, NeverTouchesTheKeysOfAFarDocument) {
  constexpr int64_t kTokens = 200, kSecond = 128;
  const Heads heads{2, 1, 8};
  std::vector<int32_t> starts(kTokens, kSecond);
  std::fill_n(starts.begin(), kSecond, 0);
  const kernels::AttentionSpec spec{.heads = heads, .document_starts = ids_of({1, kTokens}, starts)};
  const Tensor qkv = random_tensor({1, kTokens, heads.columns()}, 1),
               gradient = random_tensor({1, kTokens, heads.query_columns()}, 2);
  const auto second = [&](const Tensor& all) { return slice(all, 1, kSecond, kTokens - kSecond).value(); };
  const PlainAttention expected(second(qkv), second(gradient), heads, true);
  set(qkv, heads.columns() - 1, NAN);
  const auto out = kernels::attention(qkv, spec);
  EXPECT_TRUE(close(second(out.values), expected.values, 1e-5));
  EXPECT_TRUE(close(second(kernels::attention_backward(qkv, out, gradient, spec)), expected.at_qkv, 1e-5));
}

TEST_P(Attention, KeepsItsWindowThroughACache) {
  const Heads heads{2, 1, 8};
  const AttentionOptions options{.scale = 0.2F, .window = 3};
  const Tensor qkv = random_tensor({1, 9, heads.columns()}, 1);
  const PlainAttention expected(qkv, zeros({1, 9, heads.query_columns()}), heads, true, options);
  for (const char* format : {"auto", "fp16"}) {
    KvCache cache(9, format);
    Doubles found;
    for (const auto& [first, count] : {std::pair{0, 5}, {5, 1}, {6, 3}})
      std::ranges::copy(doubles(cache.layer(0).attend(slice(qkv, 1, first, count).value(), heads, options)),
                        std::back_inserter(found));
    EXPECT_TRUE(close(found, expected.values, 2e-3)) << format;
  }
}

}  // namespace
}  // namespace mantissa::test
