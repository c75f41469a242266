// Compares steps that replay a CUDA graph with the same steps launched kernel by kernel.
#include <algorithm>
#include <cstdlib>

#include "tests/support/tiny_training.h"

namespace mantissa::test {
namespace {

constexpr TransformerConfig kModel{
    .layers = 1, .heads = 2, .width = 32, .context = 16, .vocab = 50, .dropout = 0.1};

class SteadyGraph : public testing::Test {
 protected:
  void SetUp() override {
    if (std::getenv("MANTISSA_CUDA_NO_CACHE") != nullptr) GTEST_SKIP() << "no address stays";
  }

  // Runs `script` without and with a CUDA graph, and expects identical weights. Returns the second engine's
  // `describe_cuda_graph()`.
  static std::string expect_same_bits(EngineOptions options,
                                      const std::function<void(TinyTraining&)>& script) {
    options.optimizer.lr = cosine(1e-2, 8);
    std::array<Doubles, 2> weights;
    std::string said;
    for (const bool graph : {false, true}) {
      options.cuda_graph = graph;
      TinyTraining run(kModel, options);
      script(run);
      weights[graph ? 1 : 0] = weights_of(run.model);
      said = run.engine.describe_cuda_graph();
    }
    EXPECT_EQ(weights[0], weights[1]) << options.precision.name;
    return said;
  }

  static auto steps(int count) {
    return [count](TinyTraining& run) {
      for (int step = 0; step < count; ++step) run.step(2);
    };
  }
};

TEST_F(SteadyGraph, FollowsTheRateTheBatchAndTheNoiseInEveryPreset) {
  for (const std::string_view preset : Precision::presets()) {
    const std::string said = expect_same_bits({.precision = Precision(preset)}, steps(4));
    EXPECT_TRUE(said.starts_with("2 steps") || said.starts_with("3 steps")) << preset << ": " << said;
  }
}

TEST_F(SteadyGraph, HoldsEveryPassOfAnyLayout) {
  const EngineOptions options{.precision = Precision("fp8-delayed"),
                              .micro_batch = 1,
                              .layout = {.shard = Shard::full, .recompute = true}};
  EXPECT_EQ(expect_same_bits(options, steps(5)), "4 steps replayed as a CUDA graph");
}

TEST_F(SteadyGraph, HoldsMuonLeanStateAndOsciReset) {
  EngineOptions options{.precision = Precision("mxfp4-mxfp6"),
                        .optimizer = {.rule = "muon", .state = OptimizerState::lean},
                        .z_loss = 0.01};
  options.precision.osci_reset = {.threshold = 1, .start = 0, .period = 6, .window = 5};
  EXPECT_TRUE(mentions(expect_same_bits(options, steps(6)), {"3 steps replayed"}));
}

TEST_F(SteadyGraph, SkipsStepsAsTheLossScaleFalls) {
  const EngineOptions options{.precision = Precision("fp16"), .loss_scale = {.initial = 0x1p24F}};
  expect_same_bits(options, [](TinyTraining& run) {
    steps(3)(run);
    EXPECT_TRUE(run.step(2).skipped());
    steps(7)(run);
    EXPECT_FALSE(run.step(2).skipped());
  });
}

TEST_F(SteadyGraph, IsRecordedAgainWhenTheRecipeChangesOrThePullStarts) {
  Precision late_qat("qat-int4"), pulled("mxfp4-mxfp6-plus");
  late_qat.qat_start = 5;
  pulled.pull.start = 0.5;
  for (const Precision& precision : {late_qat, pulled})
    EXPECT_EQ(expect_same_bits({.precision = precision}, steps(8)), "5 steps replayed as a CUDA graph");
}

TEST_F(SteadyGraph, OutlivesValidationAndLeavesOtherTensorsAlone) {
  const std::string said = expect_same_bits({}, [](TinyTraining& run) {
    steps(3)(run);
    run.engine.evaluate(learnable_batch(3, 9), run.loss);
    run.step(2);
    // This tensor takes memory that the captured step had used.
    const Tensor kept = Tensor::zeros({4096}, DType::fp32, run.engine.device());
    steps(2)(run);
    run.step(1);
    const Tensor seen = kept.to(Device::cpu);
    EXPECT_EQ(std::ranges::count(seen.floats(), 0.0F), 4096);
  });
  EXPECT_EQ(said, "3 steps replayed as a CUDA graph");
}

TEST_F(SteadyGraph, FillsATensorThatTheRecordedStepKeeps) {
  expect_same_bits({}, [](TinyTraining& run) {
    Tensor kept;
    bool keeps = false;
    run.loss = [&](const Batch& batch) {
      const Loss loss = cross_entropy(run.model(batch.inputs), batch.targets);
      if (keeps) kept = loss.sum().value().clone();
      return loss;
    };
    steps(3)(run);
    run.step(1);  // a new shape, so that the next step is captured again
    keeps = true;
    const StepReport report = run.step(1);
    keeps = false;
    EXPECT_NEAR(kept.item() / 16, report.loss(), 1e-5);
    steps(3)(run);
  });
}

TEST_F(SteadyGraph, StopsWhenAnotherEngineTakesTheModel) {
  TinyTraining run(kModel, {.cuda_graph = true});
  steps(3)(run);
  const Engine newer(run.world, run.model, {.device = Device::cpu});
  EXPECT_TRUE(fails_with({"newer Engine"}, [&] { run.step(2); }));
}

TEST_F(SteadyGraph, GivesWayToALossThatReadsTheGpu) {
  const std::string said = expect_same_bits({.precision = Precision("mxfp8")}, [](TinyTraining& run) {
    run.loss = [&run](const Batch& batch) {
      // When `item()` breaks the capture, the weights look quantised, but the captured kernels have never
      // run.
      const Loss loss = cross_entropy(run.model(batch.inputs), batch.targets);
      EXPECT_GT(loss.sum().value().item(), 0);
      return loss;
    };
    steps(4)(run);
  });
  EXPECT_EQ(said,
            "0 steps replayed as a CUDA graph; recording failed: the host waits for the GPU within a step");
}

TEST_F(SteadyGraph, GivesWayToALossThatBringsItsOwnData) {
  const std::string said = expect_same_bits({}, [](TinyTraining& run) {
    run.loss = [&run](const Batch& batch) {
      const Batch other = learnable_batch(2, 100 + run.engine.steps()).to(run.engine.device());
      return cross_entropy(run.model(batch.inputs), other.targets);
    };
    steps(4)(run);
  });
  EXPECT_TRUE(mentions(said, {"0 steps", "from the CPU to the GPU"}));
}

}  // namespace
}  // namespace mantissa::test
