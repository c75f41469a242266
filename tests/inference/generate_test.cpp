#include <cmath>

#include "autograd/tape.h"
#include "inference/generate.h"
#include "kernels/layout.h"
#include "nn/kv_cache.h"
#include "nn/layer_cache.h"
#include "tests/support/fixture_models.h"
#include "tests/support/reference_formats.h"

namespace mantissa::test {
namespace {

using Ids = std::vector<int32_t>;

TEST(Generation, GreedyTextIsThatOfTransformers) {
  for (const std::string& name : kFixtureModels) {
    const Ids expected = recorded()[name]["greedy"];
    Ids streamed;
    const GenerateOptions options{.tokens = 9,
                                  .sampling = {.temperature = 0},
                                  .on_token = [&](int32_t token) { streamed.push_back(token); }};
    EXPECT_EQ(generate(*load_model(fixture(name)), std::span(expected).first(3), options),
              Ids(expected.begin() + 3, expected.end()))
        << name;
    EXPECT_EQ(streamed, Ids(expected.begin() + 3, expected.end()));
  }
}

TEST(Generation, StopsAtAnEndTokenAndGoesOnPastTheContext) {
  const auto model = load_model(fixture("llama"));
  const Ids prompt{1, 2, 3};
  const Ids text = generate(*model, prompt, {.tokens = 20});
  EXPECT_EQ(text.size(), 20);
  EXPECT_EQ(generate(*model, prompt, {.end_tokens = {text[4]}}),
            Ids(text.begin(), std::ranges::find(text, text[4])));
  EXPECT_NE(generate(*model, prompt, {.tokens = 5, .sampling = {.seed = 2}}),
            Ids(text.begin(), text.begin() + 5));
  EXPECT_TRUE(fails_with({"13 tokens", "12"}, [&] { generate(*model, Ids(13, 1)); }));
  EXPECT_TRUE(fails_with({"40", "vocabulary"}, [&] { generate(*model, Ids{40}); }));
}

TEST(Sampling, DrawsFollowTheDistributionThatIsLeft) {
  const std::vector<float> logits{std::log(0.1F), std::log(0.4F), std::log(0.2F), std::log(0.3F)};
  const auto shares = [&](const Sampling& sampling) {
    Doubles counts(4);
    for (int index = 0; index < 8000; ++index) counts[sampling.choose(logits, index)] += 1.0 / 8000;
    return counts;
  };
  EXPECT_TRUE(close(shares({1}), {0.1, 0.4, 0.2, 0.3}, 0.04));
  EXPECT_TRUE(close(shares({0.5}), {1.0 / 30, 16.0 / 30, 4.0 / 30, 9.0 / 30}, 0.04));
  EXPECT_TRUE(close(shares({1, 2}), {0, 4.0 / 7, 0, 3.0 / 7}, 0.04));
  EXPECT_TRUE(close(shares({1, 0, 0.75}), {0, 4.0 / 9, 2.0 / 9, 3.0 / 9}, 0.04));
  EXPECT_TRUE(close(shares({1, 2, 0.55}), {0, 1, 0, 0}, 1e-9));
  EXPECT_TRUE(close(shares({1e-300}), {0, 1, 0, 0}, 1e-9));
}

constexpr Heads kHeads{1, 1, 32};
constexpr int64_t kTokens = 100;

// Returns one layer's attention over `qkv`, fed to the cache `step` tokens at a time.
Doubles attended(KvCache& cache, const Tensor& qkv, int64_t step) {
  Doubles all;
  for (int64_t first = 0; first < kTokens; first += step) {
    const int64_t count = std::min(step, kTokens - first);
    std::ranges::copy(
        doubles(cache.layer(0).attend(qkv.slice(first, count).reshape({1, count, 96}).clone(), kHeads)),
        std::back_inserter(all));
  }
  return all;
}

// Returns the attention output of the last query only.
Doubles reference_attention(const Matrix& queries, const Matrix& keys, const Matrix& values) {
  const Matrix scores = dot_rows(queries, keys);
  Doubles out(32);
  double total = 0;
  for (int64_t token = 0; token < kTokens; ++token) {
    const double weight = std::exp(scores.at(kTokens - 1, token) / std::sqrt(32));
    total += weight;
    for (int64_t channel = 0; channel < 32; ++channel) out[channel] += weight * values.at(token, channel);
  }
  for (double& value : out) value /= total;
  return out;
}

// Rounds 32 numbers, which lie `stride` apart, to KIVI's grid from their minimum to their maximum.
void round_group(double* first, int64_t stride, int bits) {
  double low = *first, high = *first;
  for (int64_t i = 0; i < 32; ++i)
    std::tie(low, high) = std::pair(std::min(low, first[i * stride]), std::max(high, first[i * stride]));
  const double step = (high - low) / ((1 << bits) - 1);
  for (int64_t i = 0; i < 32; ++i)
    first[i * stride] = low + step * std::round((first[i * stride] - low) / step);
}

TEST(KvCaches, HoldWhatTheirFormatsSayInTheBytesThatTheySay) {
  const Tensor qkv = random_tensor({kTokens, 96}, 1);
  const auto part = [&](int64_t index) {
    return Matrix::of(kernels::transpose(kernels::transpose(qkv, 0, 1).slice(32 * index, 32), 0, 1));
  };
  // KIVI has packed 96 keys and 64 values, with two FP16 numbers for each group of 32. The other 40 are still
  // in FP16.
  for (const auto& [name, format, bytes] :
       std::initializer_list<std::tuple<std::string, std::string, int64_t>>{
           {"auto", "fp32", 200 * 128},
           {"bf16", "bf16", 200 * 64},
           {"fp8", "e4m3", 200 * 32},
           {"int8", "int8", 200 * 36},
           {"fp4", "nvfp4", 200 * 18 + 8},
           {"kivi4", "fp16", 160 * 20 + 40 * 64},
           {"kivi2", "fp16", 160 * 12 + 40 * 64}}) {
    SCOPED_TRACE(name);
    const ReferenceOptions unscaled{.amax = 448 * 6};
    Matrix keys = reference_cast(part(1), format, unscaled),
           values = reference_cast(part(2), format, unscaled);
    for (int64_t index = 0; name.starts_with("kivi") && index < 96; ++index) {
      round_group(&keys.values[index / 32 * 32 * 32 + index % 32], 32, name.back() - '0');
      if (index < 64) round_group(&values.values[index * 32], 1, name.back() - '0');
    }
    KvCache whole(kTokens, name), in_steps(kTokens, name);
    const Doubles out = attended(whole, qkv, kTokens);
    EXPECT_TRUE(close({out.end() - 32, out.end()}, reference_attention(part(0), keys, values),
                      name.starts_with("kivi") ? 5e-3 : 2e-5));
    EXPECT_TRUE(close(attended(in_steps, qkv, on_cuda() ? 23 : 1), out, 2e-5));
    EXPECT_EQ(whole.bytes(), bytes);
  }
}

}  // namespace
}  // namespace mantissa::test
