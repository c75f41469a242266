// The reference here is plain data parallelism, which engine_ranks_test.cpp compares with one rank.
#include <cmath>

#include "autograd/ops.h"
#include "autograd/recompute.h"
#include "kernels/profile.h"
#include "models/model_folder.h"
#include "tests/support/layouts.h"

namespace mantissa::test {
namespace {

// A few steps suffice on CUDA: the emulator is slow, and a stream-ordering bug shows at once.
int64_t steps() { return on_cuda() ? 3 : 20; }

Trace trained(const TransformerConfig& config, const EngineOptions& options, int64_t count = steps()) {
  TinyTraining run(config, options);
  return trace_of(run, count);
}

void expect_close(const Trace& found, const Trace& expected, double tolerance) {
  EXPECT_TRUE(close(found.losses, expected.losses, tolerance));
  EXPECT_TRUE(close(found.norms, expected.norms, tolerance));
  EXPECT_TRUE(close(found.weights, expected.weights, 10 * tolerance));
}

TEST(RanksInLayouts, EachTrainsAlikeInFp32) {
  const int ranks = World().size();
  for (const Architecture arch : {Architecture::gpt2, Architecture::gemma3}) {
    // The key bias's gradient is pure rounding noise, which a smaller AdamW epsilon would amplify into
    // full-size updates.
    EngineOptions options{.precision = Precision("fp32"), .optimizer = {.epsilon = 1e-5}, .micro_batch = 2};
    const Trace expected = trained(awkward_model(arch, ranks), options);
    for (const Layout& layout : every_layout(ranks)) {
      options.layout = layout;
      options.layout.recompute = arch != Architecture::gpt2;
      SCOPED_TRACE(describe(options.layout, ranks));
      expect_close(trained(awkward_model(arch, ranks), options), expected, 1e-5);
    }
  }
}

// With one micro-batch and no clipping, every sharding stage adds the same terms in the same order.
TEST(RanksInLayouts, NoStageChangesABitInAnyPreset) {
  if (on_cuda() && World().size() > 2) GTEST_SKIP() << "NCCL's order of three terms depends on their place";
  for (const std::string_view preset : Precision::presets()) {
    // The schedule has a last step, so that the presets with a `GridPull` start pulling.
    EngineOptions options{.precision = Precision(preset),
                          .optimizer = {.lr = cosine(1e-3, 3, {0, 1e-3}), .clip = 0}};
    const Trace expected = trained(kTinyLlama, options, 3);
    for (const Shard stage : {Shard::optimizer, Shard::gradients, Shard::full}) {
      if (on_cuda() && stage != Shard::full) continue;
      options.layout = {.shard = stage, .recompute = stage == Shard::full};
      const Trace found = trained(kTinyLlama, options, 3);
      EXPECT_EQ(found.losses, expected.losses) << preset << ", " << name_of(stage);
      EXPECT_TRUE(found.weights == expected.weights) << preset << ", " << name_of(stage);
    }
  }
}

TEST(RanksInLayouts, SplitLayersStayCloseInLowPrecision) {
  const int ranks = World().size();
  for (const char* preset : {"bf16", "fp16", "fp8-delayed", "fp8-block", "mxfp4-mxfp6", "mxfp4"}) {
    if (on_cuda() && ranks > 2 && preset != std::string("fp8-delayed")) continue;
    SCOPED_TRACE(preset);
    EngineOptions options{.precision = Precision(preset), .loss_scale = {.initial = 256}};
    const Trace expected = trained(awkward_model(Architecture::gpt2, ranks), options, 3);
    options.layout = {.shard = Shard::full, .tensor_parallel = ranks == 4 ? 2 : ranks};
    const Trace found = trained(awkward_model(Architecture::gpt2, ranks), options, 3);
    EXPECT_TRUE(close(found.losses, expected.losses, 5e-3));
    EXPECT_TRUE(close(found.norms, expected.norms, 5e-2));
  }
}

TEST(RanksInLayouts, GradientsSentInBf16AreRoundedAndNoMore) {
  const int ranks = World().size();
  EngineOptions options{.precision = Precision("fp32"), .micro_batch = 2};
  const Trace expected = trained(kTinyLlama, options, 2);
  for (const Layout& layout : every_layout(ranks)) {
    if (layout.tensor_parallel > 1) continue;
    options.layout = layout;
    options.layout.gradient_wire = DType::bf16;
    const Trace found = trained(kTinyLlama, options, 2);
    EXPECT_TRUE(close(found.norms, expected.norms, 2e-3)) << describe(options.layout, ranks);
    EXPECT_NE(found.norms, expected.norms) << describe(options.layout, ranks);
  }
}

// Each sample takes one of two branches, so the ranks request different weights at different times.
struct Routed : Module {
  Linear left{this, "left", 3, 2};
  Linear right{this, "right", 3, 2, {.bias = false}};
  Parameter mix{this, "mix", {2, 2}, normal(1)};
  Parameter gain{this, "gain", {}, constant(2)};
  Parameter unused{this, "unused", {2, 70}, normal(1)};

  Var operator()(const Tensor& x) {
    const bool goes_left = x.to_floats()[0] > 0;
    return matmul(recomputable(
                      [this, x, goes_left] { return goes_left ? matmul(tanh(left(x)), mix) : right(x); }),
                  mix) *
           gain;
  }
};

TEST(RanksInLayouts, ShardAModelWhoseLayersDependOnTheSample) {
  const World world;
  const auto weights_after = [&](const Layout& layout, const char* preset) {
    Routed model;
    Engine engine(world, model,
                  {.precision = Precision(preset),
                   .optimizer = {.lr = 1e-2, .epsilon = 1e-4},
                   .micro_batch = 1,
                   .layout = layout});
    for (int step = 0; step < 6; ++step) {
      engine.step({random_tensor({step + 1, 3}, step), random_tensor({step + 1, 2}, step + 9)},
                  [&](const Batch& b) { return mse(model(b.inputs), b.targets); });
    }
    return weights_of(model);
  };
  for (const auto& [preset, tolerance] : {std::pair{"fp32", 1e-6}, {"bf16", 1e-3}}) {
    const Doubles expected = weights_after({}, preset);
    for (const Shard stage : {Shard::optimizer, Shard::gradients, Shard::full}) {
      EXPECT_TRUE(close(weights_after({.shard = stage, .recompute = true}, preset), expected, tolerance))
          << preset << ", " << name_of(stage);
    }
  }
}

TEST(RanksInLayouts, ServeARankThatStraysFromItsScript) {
  if (!on_cuda()) GTEST_SKIP() << "only GPUs' hosts follow scripts";
  const World world;
  const auto weights_after = [&](const Layout& layout) {
    Routed model;
    Engine engine(world, model,
                  {.precision = Precision("fp32"),
                   .optimizer = {.lr = 1e-2, .epsilon = 1e-4},
                   .layout = layout,
                   .cuda_graph = true});
    for (int step = 0; step < 5; ++step) {
      std::vector<float> inputs(size_t{3} * world.size(), 1);
      if (step == 3) inputs[0] = -1;
      engine.step({Tensor::from_floats({world.size(), 3}, inputs), random_tensor({world.size(), 2}, step)},
                  [&](const Batch& b) { return mse(model(b.inputs), b.targets); });
    }
    return weights_of(model);
  };
  EXPECT_TRUE(close(weights_after({.shard = Shard::full}), weights_after({}), 1e-6));
}

// A script is a repeated order of collectives that ranks follow without negotiating (see `CollectiveOrder`).
// Here the ranks have different numbers of micro-batches, and the last step stops gathering weights as FP8
// codes.
TEST(RanksInLayouts, ScriptsChangeNoBit) {
  if (!on_cuda()) GTEST_SKIP() << "only GPUs' hosts follow scripts";
  TransformerConfig config = kTinyLlama;
  config.layers = 1;
  config.width = 64;
  config.mlp_width = 64;
  EngineOptions options{.precision = Precision("fp8-delayed"),
                        .micro_batch = 1,
                        .layout = {.shard = Shard::full, .tensor_parallel = World().size() == 4 ? 2 : 1}};
  options.precision.overrides = {{.from_step = 5, .recipe = Precision("bf16").recipe}};
  const Trace expected = trained(config, options, 5);
  options.cuda_graph = true;
  EXPECT_TRUE(trained(config, options, 5) == expected);
}

TEST(RanksInLayouts, APassFillsNoLinearWeightsGradient) {
  // Every matrix of this model can be sharded over up to four ranks without padding.
  TinyTraining run({.arch = Architecture::llama,
                    .layers = 1,
                    .heads = 2,
                    .width = 48,
                    .context = 16,
                    .vocab = 64,
                    .mlp_width = 32},
                   {.micro_batch = 1, .layout = {.shard = Shard::full}});
  const auto filled_bytes = [&](int64_t passes) {
    kernels::KernelCosts costs;
    const kernels::Profiling profiling(costs);
    run.step(passes * run.world.size());
    return costs["fill"].bytes;
  };
  run.step(run.world.size());
  EXPECT_EQ(filled_bytes(2) - filled_bytes(1), 64 * 48 * 4)
      << "the embedding's, whose rows are only added to";
}

// A gradient buffer that lives for only one pass starts as stale memory. None of these ways of using a weight
// may leave any of that memory in the gradient.
TEST(RanksInLayouts, TransientGradientsHoldOnlyWhatThePassAdded) {
  struct Uses : Module {
    Linear twice{this, "twice", 5, 5};
    Linear read_before{this, "read_before", 5, 5};
    Linear read_after{this, "read_after", 5, 5};
    Linear dead_end{this, "dead_end", 5, 5};
    Linear one_row{this, "one_row", 5, 1};

    Var operator()(const Var& x) {
      dead_end(x);
      const Var hidden = read_before(matmul(twice(tanh(twice(x))), read_before.weight));
      return one_row(matmul(read_after(hidden), read_after.weight));
    }
  };
  const World world;
  const auto norms_of = [&](Shard stage) {
    Uses model;
    Engine engine(world, model,
                  {.precision = Precision("fp32"), .micro_batch = 2, .layout = {.shard = stage}});
    Doubles norms;
    for (int step = 0; step < 2; ++step) {
      norms.push_back(engine
                          .step({random_tensor({9, 5}, step), random_tensor({9, 1}, step + 9)},
                                [&](const Batch& b) { return mse(model(b.inputs), b.targets); })
                          .grad_norm());
    }
    return norms;
  };
  EXPECT_TRUE(close(norms_of(Shard::gradients), norms_of(Shard::none), 1e-6));
}

TEST(RanksInLayouts, CountEachGradientOnceInTheNorm) {
  struct Pair : Module {
    Linear split{this, "split", 1, 9, {.bias = false, .split = Split{}}};
    Linear back{this, "back", 9, 1, {.bias = false, .split = Split{Split::Along::inputs}}};
    Parameter copied{this, "copied", {1}, constant(0)};
  } model;
  model.split.weight.assign(constant(0));
  model.back.weight.assign(constant(1));
  const World world;
  Engine engine(world, model, {.precision = Precision("fp32"), .layout = {.tensor_parallel = world.size()}});
  // The norm is that of nine gradients of 1 and one gradient of 4.
  const StepReport report = engine.step({Tensor::from_floats({1, 1}, {1})}, [&](const Batch& b) {
    return mean(model.back(model.split(b.inputs)) + Var(model.copied) * 4);
  });
  EXPECT_EQ(report.grad_norm(), 5);
  EXPECT_TRUE(fails_with({"split.weight", "split over the ranks"}, [&] { sum(model.split.weight); }));
}

TEST(RanksInLayouts, AllSkipAndNameTheNonFiniteTensorInEach) {
  const int ranks = World().size();
  for (const Layout& layout : {Layout{.shard = Shard::full}, Layout{.tensor_parallel = ranks}}) {
    TinyTraining run(awkward_model(Architecture::gpt2, ranks),
                     {.precision = Precision("fp8-delayed"), .max_skips_in_a_row = 2, .layout = layout});
    run.step();
    const LossFunction overflowing = [&](const Batch& batch) {
      Logits logits = run.model(batch.inputs);
      if (run.world.rank() == 1) logits.hidden = poison_gradient(logits.hidden, INFINITY);
      return cross_entropy(logits, batch.targets);
    };
    const Doubles before = weights_of(run.model);
    EXPECT_TRUE(run.engine.step(learnable_batch(6, 1), overflowing).skipped());
    EXPECT_TRUE(fails_with({"non-finite"}, [&] { run.engine.step(learnable_batch(6, 1), overflowing); }));
    EXPECT_EQ(weights_of(run.model), before);
    const Tensor spoilt = Tensor::zeros(run.model.blocks[1].mlp_in.weight.shape());
    spoilt.floats().back() = NAN;
    run.model.blocks[1].mlp_in.weight.assign(copy_of(spoilt));
    EXPECT_TRUE(mentions(run.engine.evaluate(learnable_batch(1, 1), run.loss).non_finite,
                         {"blocks.1.mlp_in.weight"}));
  }
}

TEST(RanksInLayouts, HandTheWeightsFromOneToTheNext) {
  const World world;
  Transformer model(awkward_model(Architecture::llama, world.size()));
  model.initialize();
  const Doubles expected = weights_of(model);
  for (const Layout& layout :
       {Layout{.shard = Shard::full}, Layout{.tensor_parallel = world.size()}, Layout{}}) {
    const Engine engine(world, model, {.layout = layout});
    EXPECT_EQ(weights_of(model), expected);
    if (layout.shard != Shard::full) continue;
    EXPECT_TRUE(
        fails_with({"token_embedding.weight", "gathered()"}, [&] { model.token_embedding.weight.value(); }));
    EXPECT_TRUE(fails_with({"save_model(world"}, [&] { save_model(model, "never-written"); }));
  }
}

TEST(RanksInLayouts, ThatCannotWorkAreRefusedWithSizesThatWould) {
  const World world;
  const auto refused = [&](Module& model, const Layout& layout, const Words& words) {
    return fails_with(words, [&] { Engine(world, model, {.layout = layout}); });
  };
  Transformer five_heads({.heads = 5, .width = 20});
  EXPECT_TRUE(refused(five_heads, {.tensor_parallel = world.size()},
                      {"`tensor_parallel`", "5 heads", "would work are 1"}));
  EXPECT_TRUE(refused(five_heads, {.shard = Shard::full, .shard_group = 5},
                      {"`shard_group` 5", "would work are 1, "}));
  Routed unsplit;
  EXPECT_TRUE(refused(unsplit, {.tensor_parallel = world.size()}, {"Split"}));
}

}  // namespace
}  // namespace mantissa::test
