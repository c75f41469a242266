// Tests the precision options beyond one layer's rounding: per-layer and per-step overrides, the tail and
// master weights. It also tests the z-loss.
#include <cmath>

#include "autograd/ops.h"
#include "autograd/precision_plan.h"
#include "kernels/elementwise.h"
#include "tests/support/layouts.h"
#include "tests/support/reference_formats.h"

namespace mantissa::test {
namespace {

TEST(Overrides, TheLastThatAppliesWinsOverTheTailAndLosesToAnExclusion) {
  const Transformer model(kTinyGpt2);
  const auto recipe = [](const char* preset) { return Precision(preset).recipe; };
  Precision precision("mxfp6");
  precision.fallback_tail = 0.25;
  precision.overrides = {{{"*.mlp_in"}, 9, recipe("mxint8")},
                         {{"blocks.0.*"}, 5, recipe("mxfp8")},
                         {{"blocks.1.qkv"}, 1, recipe("nvfp4")}};
  precision.exclude = {"blocks.0.qkv"};
  PrecisionPlan plan(precision, model.parameters(), device());
  const auto presets_at = [&](int64_t step) {
    plan.enter_step(step);
    std::string names;
    for (const Parameter* weight : model.parameters()) {
      for (const char* preset : {"bf16", "mxfp6", "mxfp8", "mxint8", "nvfp4"}) {
        if (!layer_name(*weight).empty() && *plan.recipe_of(*weight) == recipe(preset))
          names.append(preset).append(" ");
      }
    }
    return names;
  };
  EXPECT_EQ(presets_at(4), "bf16 mxfp6 mxfp6 mxfp6 nvfp4 mxfp6 bf16 bf16 ");
  EXPECT_EQ(presets_at(5), "bf16 mxfp8 mxfp8 mxfp8 nvfp4 mxfp6 bf16 bf16 ");
  EXPECT_EQ(presets_at(9), "bf16 mxfp8 mxfp8 mxfp8 nvfp4 mxfp6 mxint8 bf16 ");
  precision.overrides[0].layers = {};
  PrecisionPlan for_all(precision, model.parameters(), device());
  for_all.enter_step(9);
  EXPECT_TRUE(mentions(for_all.describe().at(3) + for_all.describe().at(9),
                       {"3 layers from step 5", "1 layer from step 9"}));
  precision.overrides[0].layers = {"mlp"};
  EXPECT_TRUE(fails_with({"override", "'mlp'", "blocks.0.qkv"},
                         [&] { PrecisionPlan(precision, model.parameters(), device()); }));
}

TEST(Overrides, ASwitchTakesEffectAtItsStepAndFindsItsDelayedScales) {
  Precision switching("bf16");
  switching.overrides = {{.from_step = 3, .recipe = Precision("fp8-delayed").recipe}};
  TinyTraining plain(kTinyGpt2, {});
  TinyTraining switched(kTinyGpt2, {.precision = switching});
  // Make the gradients so small that an FP8 scale of 1 would flush them to zero.
  for (TinyTraining* run : {&plain, &switched}) {
    run->loss = [whole = run->loss](const Batch& batch) { return whole(batch).mean() * 1e-6F; };
  }
  for (int step = 1; step < 3; ++step) EXPECT_EQ(switched.step().grad_norm(), plain.step().grad_norm());
  const Batch held_out = learnable_batch(4, 99);
  EXPECT_EQ(switched.engine.evaluate(held_out, switched.loss).loss,
            plain.engine.evaluate(held_out, plain.loss).loss);
  const double ratio = switched.step().grad_norm() / plain.step().grad_norm();
  EXPECT_NE(ratio, 1);
  EXPECT_NEAR(ratio, 1, 0.03);
  for (const LayerRounding& layer : switched.engine.measure_rounding(held_out, switched.loss))
    EXPECT_LT(layer.operands[2].share(layer.operands[2].underflowed), 1e-3) << layer.layer;
}

TEST(Masters, WithoutThemSmallUpdatesAreLost) {
  const auto weight_after = [](bool masters) {
    const World world;
    Linear layer(nullptr, "layer", 1, 1, {.bias = false});
    layer.weight.assign(constant(1));
    EngineOptions options{.optimizer = {.lr = 1e-3, .weight_decay = 0}};
    options.precision.masters = masters;
    Engine engine(world, layer, options);
    for (int step = 0; step < 10; ++step)
      engine.step({tensor_of({1, 1}, {1})}, [&](const Batch& batch) { return mean(layer(batch.inputs)); });
    return layer.weight.gathered().item();
  };
  EXPECT_NEAR(weight_after(true), 0.99, 1e-5);
  EXPECT_EQ(weight_after(false), 1);  // the update is lost: BF16's spacing below 1 is 0.004
}

TEST(FallbackBlocks, KeepWholeBlocksAtTheEnd) {
  TransformerConfig config = kTinyGpt2;
  config.layers = 12;
  const Transformer model(config);
  Precision precision("mxfp4");
  precision.fallback_blocks = 2;
  const PrecisionPlan plan(precision, model.parameters(), device());
  for (const Parameter* weight : model.parameters()) {
    const std::string layer = layer_name(*weight);
    const bool is_last = layer.starts_with("blocks.10.") || layer.starts_with("blocks.11.");
    EXPECT_TRUE(layer.empty() || *plan.recipe_of(*weight) == Precision(is_last ? "bf16" : "mxfp4").recipe)
        << layer;
  }
}

// The gradient of cross-entropy with z·L² is softmax × (1 + 2zL) − onehot, where L is the log-sum-exp.
TEST(ZLoss, ChangesTheGradientAndNotTheLoss) {
  constexpr int64_t kClasses = 24;
  constexpr double kZ = 0.05;
  for (const auto& [preset, tolerance] : {std::pair("fp32", 1e-5), {"bf16", 1e-2}}) {
    for (const bool fused : {false, true}) {
      struct Head : Module {
        Parameter weight{this,
                         "weight",
                         {kClasses, 1},
                         copy_of(kernels::converted(random_tensor({kClasses}, 1, DType::bf16, 2), DType::fp32)
                                     .to(Device::cpu))};
      } head;
      const World world;
      Engine engine(world, head, {.precision = Precision(preset), .z_loss = kZ});
      Doubles expected = weights_of(head);
      const StepReport report =
          engine.step({tensor_of({1, 1}, {1}), ids_of({1}, {3})}, [&](const Batch& batch) {
            const Logits logits{batch.inputs, &head.weight};
            return fused ? cross_entropy(logits, batch.targets) : cross_entropy(Var(logits), batch.targets);
          });
      double total = 0;
      for (const double logit : expected) total += std::exp(logit);
      EXPECT_NEAR(report.loss(), std::log(total) - expected[3], 1e-5);
      for (double& value : expected) value = std::exp(value) / total * (1 + 2 * kZ * std::log(total));
      expected[3] -= 1;
      EXPECT_TRUE(close(head.weight.gradient(), expected, tolerance)) << preset << " " << fused;
    }
  }
}

TEST(RoundingMeasurement, CountsWhatEachOperandLoses) {
  const World world;
  Linear layer(nullptr, "layer", 4, 1, {.bias = false});
  layer.weight.assign(copy_of(Tensor::from_floats({4}, std::vector{7.0F, 0.125F, 0.0F, 2.0F})));
  Engine engine(world, layer, {.precision = Precision("mxfp4-mxfp6")});
  const auto layers = engine.measure_rounding({tensor_of({1, 4}, {1, 2, 3, 4})},
                                              [&](const Batch& batch) { return mean(layer(batch.inputs)); });
  ASSERT_EQ(layers.size(), 1);
  const RoundingError& weight = layers[0].operands[1];
  EXPECT_EQ(std::tuple(weight.elements, weight.underflowed, weight.clipped), std::tuple(4, 1, 1));
  EXPECT_DOUBLE_EQ(weight.sqnr_db(), 10 * std::log10((49 + 0.015625 + 4) / (1 + 0.015625)));
  EXPECT_EQ(layers[0].operands[0].noise, 0);
  EXPECT_EQ(layers[0].operands[3].underflowed, 0) << "down its column, each weight has a scale of its own";
  EXPECT_EQ(layers[0].operands[5].signal, 30);
}

TEST(RoundingMeasurement, ASampleOfALargeOperandShowsTheWholesRatio) {
  const World world;
  Linear layer(nullptr, "layer", 300, 1);
  Engine engine(world, layer, {.precision = Precision("fp8-block")});
  const Tensor x = random_tensor({1100, 300}, 1);
  const auto operands =
      engine.measure_rounding({x}, [&](const Batch& batch) { return mean(layer(batch.inputs)); })[0].operands;
  const Doubles rounded = reference_cast(Matrix::of(x), "mxfp8-e4m3", {.rule = "ceil", .width = 128}).values;
  RoundingError whole;
  for (size_t i = 0; const double value : doubles(x))
    whole += {.signal = value * value, .noise = std::pow(rounded[i++] - value, 2)};
  for (const int operand : {0, 5}) {
    EXPECT_LT(operands[operand].elements, x.elements() * 0.6);
    EXPECT_NEAR(operands[operand].sqnr_db(), whole.sqnr_db(), 0.1);
  }
}

}  // namespace
}  // namespace mantissa::test
