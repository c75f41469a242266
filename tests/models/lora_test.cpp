#include "models/lora.h"
#include "autograd/parameter_storage.h"
#include "core/device_runtime.h"
#include "kernels/threads.h"
#include "precision/packed_weight.h"
#include "tests/support/fixture_models.h"
#include "tests/support/gradient_check.h"
#include "tests/support/layouts.h"
#include "tests/support/reference_formats.h"

namespace mantissa::test {
namespace {

using Lora = Workspace;

struct Adapted {
  Adapted(const TransformerConfig& config, const LoraOptions& lora, const EngineOptions& options)
      : model(config), engine(world, (add_lora(model, lora), model), options) {}

  double step() { return engine.step(learnable_batch(5, 1), loss).loss(); }

  World world;
  Transformer model;
  Engine engine;
  LossFunction loss = [this](const Batch& batch) {
    return cross_entropy(model(batch.inputs), batch.targets);
  };
};

TEST_F(Lora, PeftsAdaptersGivePeftsLossAppliedMergedAndSavedAgain) {
  for (const std::string name : {"gpt2", "llama"}) {
    const double expected = read_json_object(fixture("adapters/expected.json"))[name]["loss"];
    const auto adapted = [&](const std::filesystem::path& adapter) {
      auto model = load_model(fixture(name));
      load_adapter(*model, adapter);
      model->initialize(1, device());
      return model;
    };
    const auto model = adapted(fixture("adapters/" + name));
    EXPECT_NEAR(loss_of(*model, recorded_batch(0)), expected, 2e-5);
    save_model(*model, at(name));
    EXPECT_NEAR(loss_of(*load_model(at(name)), recorded_batch(0)), expected, 2e-5);
    save_adapter(World(), *model, at(name + "-adapter"));
    EXPECT_NEAR(loss_of(*adapted(at(name + "-adapter")), recorded_batch(0)), expected, 2e-5);
  }
}

TEST_F(Lora, GradientsPassThroughAPackedLayer) {
  Linear layer(nullptr, "layer", 70, 3);
  layer.weight.freeze(format_named("nf4-dq"));
  layer.initialize(1, device());
  EXPECT_TRUE(gradients_match({random_tensor({2, 70}, 1)}, [&](const auto& x) { return layer(x[0]); }));
}

TEST_F(Lora, OnlyTheAdaptersLearnAndTheBaseStaysPacked) {
  set_thread_count(1);  // a worker thread allocates its workspace at an unpredictable time
  const TransformerConfig config{.layers = 1, .heads = 2, .width = 128, .context = 16, .vocab = 50};
  Transformer plain(config);
  plain.initialize(1, device());
  const Doubles base = reference_cast(Matrix::of(plain.blocks[0].qkv.weight.value()), "nf4-dq").values;

  const int64_t before = memory_use(device()).bytes;
  Adapted run(config, {.rank = 2, .base_format = format_named("nf4-dq")},
              {.precision = Precision("fp32"), .optimizer = {.lr = 1e-2}});
  const int64_t held = memory_use(device()).bytes - before;
  EXPECT_GT(held, plain.parameter_count() / 2);
  EXPECT_LT(held, plain.parameter_count());  // under a byte per parameter, even with FP32 embeddings
  const double first = run.step();
  for (int step = 0; step < 3; ++step) run.step();
  EXPECT_LT(run.step(), first - 0.1);
  Parameter& weight = run.model.blocks[0].qkv.weight;
  EXPECT_TRUE(close(weight.value(), base, 0));
  EXPECT_FALSE(weight.gradient().defined());
  EXPECT_LT(8.0 * static_cast<double>(ParameterStorage::of(weight).packed()->bytes()), 4.13 * 128 * 384);
}

TEST_F(Lora, ATableHeldInBf16IsSavedUnroundedWithoutAWholeCopy) {
  const TransformerConfig config{.layers = 1, .heads = 2, .width = 32, .context = 16, .vocab = 100003};
  Adapted run(config, {.rank = 2}, {.precision = Precision("bf16")});
  runtime_of(Device::cpu).allocator().forget_peak();
  const int64_t before = memory_use(Device::cpu).bytes;
  save_model(run.model, at("model"));
  EXPECT_LT(memory_use(Device::cpu).peak_bytes - before, 2 * config.vocab * config.width);

  Transformer plain(config);
  plain.initialize(1, device());
  EXPECT_TRUE(same_bits(load_model(at("model"))->parameters()[0]->value(), plain.parameters()[0]->value()));
}

TEST_F(Lora, AFrozenModelEvaluatesButDoesNotTrain) {
  Transformer model(kTinyGpt2);
  model.freeze();
  const World world;
  Engine engine(world, model);
  const LossFunction loss = [&](const Batch& batch) {
    return cross_entropy(model(batch.inputs), batch.targets);
  };
  EXPECT_NEAR(engine.evaluate(learnable_batch(2, 1), loss).loss, 3.9, 0.1);
  EXPECT_TRUE(fails_with({"frozen"}, [&] { engine.step(learnable_batch(2, 1), loss); }));
}

TEST(RanksWithAdapters, TrainAlikeInEveryLayout) {
  const int ranks = World().size();
  if (on_cuda() && ranks > 2) GTEST_SKIP() << "the emulator is slow";
  for (const Architecture arch : {Architecture::gpt2, Architecture::llama}) {
    const auto trained = [&](const Layout& layout) {
      LoraOptions lora{.rank = 3};
      // Use groups of one value, because each tensor-parallel part of a matrix is quantised in blocks of its
      // own.
      if (arch == Architecture::gpt2) lora.base_format = format_named("int8").with_group_size(1);
      Adapted run(awkward_model(arch, ranks), lora,
                  {.precision = Precision("fp32"),
                   .optimizer = {.lr = 1e-2, .epsilon = 1e-5},
                   .micro_batch = 2,
                   .layout = layout});
      for (int step = 0; step < 2; ++step) run.step();
      return weights_of(run.model);
    };
    const Doubles expected = trained({});
    for (Layout layout : every_layout(ranks)) {
      layout.recompute = arch == Architecture::llama;
      EXPECT_TRUE(close(trained(layout), expected, 1e-4)) << describe(layout, ranks);
    }
  }
}

}  // namespace
}  // namespace mantissa::test
