#include <cmath>

#include "autograd/forward_context.h"
#include "autograd/layer_ops.h"
#include "autograd/precision_plan.h"
#include "autograd/tape.h"
#include "tests/support/reference_formats.h"

namespace mantissa::test {
namespace {

// The result and the gradient of `qkv`.
std::array<Doubles, 2> attended(const AttentionRecipe& recipe, const Tensor& qkv, const Heads& heads,
                                const AttentionOptions& options = {}) {
  Precision precision("fp32");
  precision.attention = recipe;
  PrecisionPlan plan(precision, {}, device());
  const ContextScope scope({.precision = {&plan}});
  Tape tape;
  const Var input = Var::leaf(qkv), out = attention(input, heads, options);
  tape.backward(out, random_tensor(out.shape(), 9));
  return {doubles(out.value()), doubles(input.gradient())};
}

GemmSpec both_in(const char* format) { return {{format_named(format)}, {format_named(format)}}; }

TEST(RoundedAttention, AgreesWithTheFusedKernelsUnderEveryMask) {
  const Heads heads{4, 2, 8};
  const Tensor qkv = random_tensor({2, 7, heads.columns()}, 1);
  const Tensor mask = tensor_of({2, 7}, {0, 1, 1, 0, 1, 1, 1, 1, 1, 1, 1, 1, 0, 0});
  const Tensor starts = ids_of({2, 7}, {0, 0, 0, 3, 3, 5, 5, 0, 1, 1, 1, 1, 1, 6});
  // Neither a rotation nor the keys' mean changes an exact product.
  const AttentionRecipe exact{
      .scores = {.rotation = {8, true}}, .key_gradient = {.rotation = {4}}, .smooth_keys = true};
  for (const AttentionOptions& options : {AttentionOptions{},
                                          {.causal = false, .scale = 0.2F},
                                          {.key_mask = mask},
                                          {.window = 3},
                                          {.document_starts = starts}}) {
    const auto found = attended(exact, qkv, heads, options), expected = attended({}, qkv, heads, options);
    for (const int part : {0, 1}) EXPECT_TRUE(close(found[part], expected[part], 2e-5));
  }
}

// One head, with each product in a format of its own, so that a product with another's format would show.
TEST(RoundedAttention, RoundsEachProductAsTheReferenceDoes) {
  constexpr int64_t kTokens = 40, kSize = 16;
  const std::array<const char*, 6> formats{"mxint8", "mxfp8-e4m3", "mxfp6-e2m3",
                                           "mxfp4",  "mxfp6-e3m2", "mxfp8-e5m2"};
  AttentionRecipe recipe;
  for (size_t index = 0; GemmSpec * product : recipe.products()) *product = both_in(formats[index++]);
  const auto multiply = [&](int product, const Matrix& a, const Matrix& b) {
    return dot_rows(reference_cast(a, formats[product]), reference_cast(b, formats[product]));
  };
  const Tensor qkv = random_tensor({1, kTokens, 3 * kSize}, 1);
  const Doubles turned = Matrix::of(qkv).transposed().values;
  const auto part = [&](int64_t index) {
    return Matrix{kSize,
                  kTokens,
                  {turned.begin() + index * kSize * kTokens, turned.begin() + (index + 1) * kSize * kTokens}}
        .transposed();
  };
  const Matrix q = part(0), k = part(1), v = part(2), at_out = Matrix::of(random_tensor({kTokens, kSize}, 9));
  Matrix p = multiply(0, q, k), at_scores = multiply(3, at_out, v);
  for (int64_t row = 0; row < kTokens; ++row) {
    double* weights = &p.values[row * kTokens];
    double* slopes = &at_scores.values[row * kTokens];
    double total = 0, expected = 0;
    for (int64_t key = 0; key < kTokens; ++key)
      total += weights[key] = key <= row ? std::exp(weights[key] / 4) : 0;
    for (int64_t key = 0; key < kTokens; ++key) expected += (weights[key] /= total) * slopes[key];
    for (int64_t key = 0; key < kTokens; ++key) slopes[key] = weights[key] * (slopes[key] - expected) / 4;
  }
  Matrix gradient{3 * kSize, kTokens, {}};
  for (const Matrix& own :
       {multiply(4, at_scores, k.transposed()), multiply(5, at_scores.transposed(), q.transposed()),
        multiply(2, p.transposed(), at_out.transposed())})
    std::ranges::copy(own.transposed().values, std::back_inserter(gradient.values));
  const auto [out, at_qkv] = attended(recipe, qkv, {1, 1, kSize});
  EXPECT_TRUE(close(out, multiply(1, p, v.transposed()).values, 1e-4));
  EXPECT_TRUE(close(at_qkv, gradient.transposed().values, 1e-4));
}

// Changes the last token, and sees whether earlier results move.
TEST(RoundedAttention, LaterTokensLeakOnlyThroughTheKeysMeanAndTheValuesScales) {
  const Heads heads{1, 1, 32};
  const Tensor qkv = random_tensor({1, 16, heads.columns()}, 1), changed = qkv.clone();
  changed.flat()
      .slice(15 * heads.columns(), heads.columns())
      .copy_from(random_tensor({heads.columns()}, 2, DType::fp32, 4));
  const auto earlier = [&](const AttentionRecipe& recipe, const Tensor& input) {
    Doubles out = attended(recipe, input, heads)[0];
    out.resize(15 * heads.size);
    return out;
  };
  const GemmSpec int8 = both_in("mxint8");
  EXPECT_EQ(earlier({.scores = int8}, changed), earlier({.scores = int8}, qkv));
  for (const AttentionRecipe& leaky :
       {AttentionRecipe{.scores = int8, .smooth_keys = true}, {.output = int8}}) {
    EXPECT_NE(earlier(leaky, changed), earlier(leaky, qkv));
    EXPECT_TRUE(close(earlier(leaky, changed), earlier(leaky, qkv), 0.04));
  }
}

}  // namespace
}  // namespace mantissa::test
