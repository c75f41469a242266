#include "quant/compress.h"
#include "tests/support/fixture_models.h"
#include "tests/support/layouts.h"

namespace mantissa::test {
namespace {

using Qat = Workspace;

TEST_F(Qat, TheExportHasTheLossThatTrainingValidated) {
  for (const std::string preset : {"qat-int4", "qat-int8", "qat-w4a8", "qat-mxfp4", "qat-nvfp4"}) {
    Precision precision(preset);
    precision.set_group_size(24);
    precision.exclude = {"blocks.0.qkv"};
    TinyTraining run(preset == "qat-w4a8" ? kTinyGpt2 : kTinyLlama,
                     {.precision = precision, .optimizer = {.lr = 1e-2}});
    for (int step = 0; step < 2; ++step) run.step(2);
    const Batch held_out = learnable_batch(2, 99);
    const double validated = run.engine.evaluate(held_out, run.loss).loss;
    save_model(run.model, at(preset), {.qat_formats = qat_formats(run.model, precision)});

    const auto model = load_model(at(preset));
    EXPECT_GT(std::abs(loss_of(*model, held_out) - validated), 2e-6) << preset;
    EXPECT_EQ(compress(*model, {.formats = ModelFolder(at(preset)).qat_formats(), .device = device()}).size(),
              7);
    save_model(*model, at(preset + "-packed"));
    EXPECT_NEAR(loss_of(*load_model(at(preset + "-packed")), held_out), validated, 1e-6) << preset;
  }
}

TEST_F(Qat, TrainingAndTheExportBreakExactTiesAlike) {
  std::vector<float> ties(size_t{96} * 32);
  for (size_t i = 0; i < ties.size(); ++i) ties[i] = (static_cast<float>(i * 5 % 16) - 7.5F) / 64;
  const Precision precision("qat-int4");
  TinyTraining run(kTinyGpt2, {.precision = precision});
  Parameter& weight = run.model.blocks[0].qkv.weight;
  weight.assign(copy_of(Tensor::from_floats({96, 32}, ties)));
  const double validated = run.engine.evaluate(learnable_batch(2, 1), run.loss).loss;
  compress(run.model, {.formats = qat_formats(run.model, precision), .device = device()});
  EXPECT_TRUE(close(weight.value().flat().slice(0, 4), {-8.0 / 64, -2.0 / 64, 2.0 / 64, 7.0 / 64}, 0));
  EXPECT_NEAR(loss_of(run.model, learnable_batch(2, 1)), validated, 1e-6);
}

TEST_F(Qat, BeforeItsStartARunIsThatOfBf16) {
  Precision late("qat-int4");
  late.qat_start = 3;
  TinyTraining run(kTinyGpt2, {.precision = late}), plain(kTinyGpt2, {});
  for (int step = 1; step <= 3; ++step)
    EXPECT_EQ(run.step(2).grad_norm() == plain.step(2).grad_norm(), step < 3) << step;
}

TEST(RanksInQat, SplitLayersRoundAsTheWholeMatrixDoes) {
  const int ranks = World().size();
  for (const char* preset : {"qat-int4", "qat-nvfp4"}) {
    const auto validated = [&](const Layout& layout) {
      TinyTraining run(awkward_model(Architecture::llama, ranks),
                       {.precision = Precision(preset), .layout = layout});
      return run.engine.evaluate(learnable_batch(2, 1), run.loss).loss;
    };
    EXPECT_NEAR(validated({.tensor_parallel = ranks}), validated({}), 2e-6) << preset;
  }
}

}  // namespace
}  // namespace mantissa::test
