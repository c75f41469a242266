#include "nn/experts.h"

#include <cmath>
#include <numeric>

#include "autograd/forward_context.h"
#include "autograd/ops.h"
#include "tests/support/tiny_training.h"
#include "train/trainer.h"

namespace mantissa::test {
namespace {

constexpr int64_t kCount = 5, kActive = 2;

ExpertsOptions options_for(int64_t width, bool normalizes) {
  return {kCount, kActive, normalizes, width, 7, {.gated = true}, {.deviation = 0.3F}, {.deviation = 0.3F}};
}

// Runs every expert on every token, and masks those that were not chosen. The loss adds each sequence's
// balance loss once for each of its tokens.
std::pair<Var, Var> without_dispatch(Experts& layer, const Var& x, bool normalizes) {
  const Var probabilities = softmax(layer.router(x));
  const Tensor chosen = probabilities >= slice(top_k(probabilities, kActive).values, -1, kActive - 1, 1);
  Var weights = probabilities * chosen;
  if (normalizes) weights = weights / reshape(sum(weights, -1), x.shape().with(-1, 1));
  Var mixed = zeros(x.shape());
  for (int64_t index = 0; Experts::Expert & expert : layer.experts)
    mixed = mixed + slice(weights, -1, index++, 1) * expert.mlp_out(swiglu(expert.mlp_in(x)));
  const Var balance =
      sum(mean(chosen, 1) / kActive * mean(probabilities, 1)) * static_cast<float>(kCount * x.shape()[1]);
  return {mixed, balance};
}

TEST(Experts, GiveTheMaskedSumOfAllExpertsAndItsGradients) {
  // Two tokens leave an expert with none, and the widths take several of a GPU's warps and none whole.
  for (const Shape& shape : {Shape{3, 9, 6}, Shape{1, 2, 261}}) {
    const bool normalizes = shape[0] > 1;
    Experts layer(nullptr, "experts", options_for(shape[2], normalizes));
    layer.initialize(1, device());
    const Tensor upstream = random_tensor(shape, 2);
    const auto results_of = [&](const std::function<std::pair<Var, Var>(const Var&)>& run) {
      layer.zero_gradients();
      Tape tape;
      const Var x =
          Var::leaf(random_tensor(shape, 1, DType::fp32, 3 / std::sqrt(static_cast<float>(shape[2]))));
      const auto [mixed, balance] = run(x);
      tape.backward(sum(mixed * upstream) + balance * 0.3F);
      std::vector results{doubles(mixed.value()), doubles(x.gradient())};
      for (Parameter* parameter : layer.parameters()) results.push_back(doubles(parameter->gradient()));
      return results;
    };
    const auto expected = results_of([&](const Var& x) { return without_dispatch(layer, x, normalizes); });
    // Padding must not read what free memory holds.
    kernels::fill(blank({1 << 16}), NAN);
    const ContextScope scope({.balance_seed = scalar(0.3F)});
    const auto found = results_of([&](const Var& x) { return std::pair(layer(x), Var(scalar(0))); });
    for (size_t index = 0; index < expected.size(); ++index)
      EXPECT_TRUE(close(found[index], expected[index], 1e-5)) << index;
  }
}

TEST(Experts, TiesGoToTheLowerIndexAndTheRouterIsFp32) {
  Experts layer(nullptr, "experts", options_for(1, true));
  // BF16 cannot tell the last expert's weight from the others.
  layer.router.weight.assign(copy_of(Tensor::from_floats({kCount, 1}, {1, 1, 1, 1, 1.001F})));
  layer.initialize(1, device());
  Doubles choices;
  const std::function routed = [&](const Parameter& /*router*/, const Tensor& chosen) {
    choices = doubles(chosen);
  };
  const ContextScope scope({.hooks = {.routed = &routed}});
  const Autocast in_bf16(DType::bf16);
  layer(to(tensor_of({1, 2, 1}, {1, -1}), DType::bf16));
  EXPECT_EQ(choices, Doubles({4, 0, 0, 1}));
}

TransformerConfig tiny_mixture() {
  TransformerConfig config = kTinyLlama;
  config.experts = {.count = 4, .width = 32};
  return config;
}

TEST(Experts, EachTokenIsCountedOnceWhateverElseRuns) {
  const auto loads_of = [](const EngineOptions& options) {
    TinyTraining run(tiny_mixture(), options);
    run.engine.evaluate(learnable_batch(2, 7), run.loss);
    return run.step(3).expert_loads();
  };
  const std::vector<ExpertLoad> loads = loads_of({.precision = Precision("fp32")});
  ASSERT_EQ(loads.size(), 2);
  EXPECT_EQ(loads[1].layer, "blocks.1.experts");
  EXPECT_EQ(
      loads_of({.precision = Precision("fp32"), .micro_batch = 1, .layout = {.recompute = true}})[1].tokens,
      loads[1].tokens);
  // Delayed scales run the first batch twice.
  const std::vector<int64_t> tokens = loads_of({.precision = Precision("fp8-delayed")})[1].tokens;
  EXPECT_EQ(std::reduce(tokens.begin(), tokens.end()), 3 * 16 * 2);
}

TEST(Experts, AnIdleExpertKeepsItsScales) {
  TinyTraining run(tiny_mixture(), {.precision = Precision("fp8-delayed"), .balance_loss = 0});
  for (Parameter* parameter : run.model.parameters()) {
    if (parameter->is_router()) parameter->assign(constant(0));
  }
  EXPECT_EQ(run.step(2).expert_loads()[0].tokens, std::vector<int64_t>({32, 32, 0, 0}));
  const ScaleTable& scales = Trainer::of(run.engine).plan.scales();
  const auto history_of = [&](const std::string& name) {
    const auto entry = std::ranges::find(scales.names(), name) - scales.names().begin();
    return std::ranges::max(doubles(scales.history().slice(entry, 1)));
  };
  EXPECT_GT(history_of("blocks.0.experts.1.mlp_in.weight/input/1"), 0);
  EXPECT_EQ(history_of("blocks.0.experts.2.mlp_in.weight/input/1"), 0);
  EXPECT_FALSE(run.step(2).skipped());
}

TEST(Experts, AllHaveTheSameDepthForAPrecisionsTail) {
  Transformer model(tiny_mixture());
  Precision precision("mxfp8");
  precision.fallback_tail = 1.0 / 8;
  const PrecisionPlan plan(precision, model.parameters(), device());
  for (const Parameter* weight : model.parameters()) {
    if (!weight->is_in_expert()) continue;
    const bool is_last = weight->name().starts_with("blocks.1") && weight->name().ends_with("mlp_out.weight");
    EXPECT_EQ(*plan.recipe_of(*weight) != precision.recipe, is_last) << weight->name();
  }
}

}  // namespace
}  // namespace mantissa::test
