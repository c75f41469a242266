#include "train/checkpoints.h"

#include <cmath>
#include <csignal>

#include "autograd/ops.h"
#include "core/communicator.h"
#include "tests/support/layouts.h"
#include "tests/support/workspace.h"
#include "train/checkpoint/manifest.h"

namespace mantissa::test {
namespace {

class Checkpoint : public Workspace {
 protected:
  // Resumes from the latest checkpoint, if there is one, and trains with a save after each step.
  Trace continued(const EngineOptions& options, int64_t up_to_step, CheckpointOptions saving = {},
                  const TransformerConfig& config = kTinyGpt2) {
    TinyTraining run(config, options);
    saving.every = 1;
    saving.on_note = [this](const std::string& line) { said_ += line + "\n"; };
    Checkpoints checkpoints(run.engine, at("run"), saving);
    resumed_at_ = checkpoints.resume_or_start();
    while (run.engine.steps() < up_to_step) {
      trace_of(run, run.engine.steps() + 1);
      checkpoints.save_if_due();
    }
    return trace_of(run, up_to_step);
  }

  std::string listing() const { return run("ls run/checkpoints | tr '\\n' ' '").out; }

  std::string said_;
  int64_t resumed_at_ = -1;
};

TEST_F(Checkpoint, ARunThatStopsAfterEveryStepEndsOnTheSameBits) {
  for (const char* preset : {"fp16", "fp8-delayed", "mxfp4-mxfp6"}) {
    // With this loss scale the first FP16 steps overflow, and the scale grows after three steps without
    // overflow.
    const EngineOptions options{.precision = Precision(preset),
                                .optimizer = {.lr = cosine(1e-2, 7, {.warmup = 2})},
                                .loss_scale = {.initial = 0x1p22F, .growth_interval = 3}};
    const TransformerConfig config = awkward_model(Architecture::gpt2, 1);
    TinyTraining unbroken(config, options);
    const Trace expected = trace_of(unbroken, 7);
    EXPECT_EQ(expected.norms[0] < 0, options.precision.loss_scaling);
    remove_all(at("run"));
    for (int step = 1; step < 7; ++step) continued(options, step, {}, config);
    EXPECT_TRUE(continued(options, 7, {}, config).weights == expected.weights) << preset;
    EXPECT_EQ(resumed_at_, 6);
    EXPECT_EQ(listing(), "step-00000005 step-00000006 step-00000007 ");
  }
}

TEST_F(Checkpoint, KeepsItsPlaceInTheRingOfMaxima) {
  const World world;
  const auto outputs_from = [&](int64_t first_reported, int64_t end, bool saves) {
    Linear layer(nullptr, "layer", 1, 1, {.bias = false});
    layer.weight.assign(constant(1));
    Engine engine(world, layer, {.precision = Precision("fp8-delayed"), .optimizer = {.lr = 0}});
    std::optional<Checkpoints> checkpoints;
    if (saves)
      checkpoints.emplace(engine, at("run"), CheckpointOptions{.on_note = [](const std::string& /*line*/) {}})
          .resume_or_start();
    Doubles outputs;
    while (engine.steps() < end) {
      // The spike keeps the delayed scale coarse until the ring buffer of amax values overwrites it.
      const Batch batch{Tensor::from_floats({1, 1}, {engine.steps() == 6 ? 448 * 0x1p12F : 1})};
      const StepReport report = engine.step(batch, [&](const Batch& b) { return mean(layer(b.inputs)); });
      if (report.step() > first_reported) outputs.push_back(report.loss());
    }
    if (saves) checkpoints->save();
    return outputs;
  };
  outputs_from(1028, 1028, true);
  EXPECT_EQ(outputs_from(1028, 1033, true), (Doubles{0, 0, 0, 1, 1}));
}

TEST_F(Checkpoint, ADamagedOneIsNamedAndTheOneBeforeIsUsed) {
  const Trace expected = continued({}, 2);
  for (const auto& [damage, file] : std::initializer_list<std::pair<std::string, std::string>>{
           {"printf x | dd bs=1 seek=900 conv=notrunc of=", "rank-00000.bin"},
           {"printf x | dd bs=1 seek=1 conv=notrunc of=", "manifest.pb"},
           {"truncate -s -1 ", "rank-00000.bin"},
           {"truncate -s 0 ", "manifest.pb"},
           {"rm ", "rank-00000.bin"},
           {"rm ", "manifest.pb"}}) {
    const std::string path = "run/checkpoints/step-00000002/" + file;
    ASSERT_EQ(run(damage + path).status, 0);
    said_.clear();
    EXPECT_TRUE(continued({}, 2) == expected);
    EXPECT_EQ(resumed_at_, 1);
    EXPECT_TRUE(mentions(said_, {"damaged", path}));
    EXPECT_EQ(listing(), "step-00000001 step-00000002 step-00000002.damaged ");
  }
  run("rm run/checkpoints/*/manifest.pb");
  EXPECT_TRUE(
      fails_with({"every checkpoint is damaged", "step-00000002/manifest.pb"}, [&] { continued({}, 2); }));
  EXPECT_EQ(listing(), "step-00000001 step-00000002 step-00000002.damaged ");
}

TEST_F(Checkpoint, AManifestIsCheckedBeyondItsChecksum) {
  continued({}, 1);
  const std::filesystem::path folder = at("run/checkpoints/step-00000001");
  const Manifest whole = read_manifest(folder);
  const auto refused = [&](const Words& words,
                           const std::function<void(Manifest&, Manifest::Piece&)>& change) {
    Manifest manifest = whole;
    change(manifest, *manifest.mutable_files(0)->mutable_pieces(0));
    write_manifest(folder, manifest);
    return fails_with(words, [&] { continued({}, 1); });
  };
  EXPECT_TRUE(
      refused({"newer Mantissa"}, [](Manifest& manifest, auto& /*piece*/) { manifest.set_version(3); }));
  EXPECT_TRUE(refused({"another `optimizer`", "momentum"}, [](Manifest& manifest, auto& /*piece*/) {
    manifest.mutable_parameters(0)->set_state(0, "momentum");
  }));
  EXPECT_TRUE(refused({"no whole model"}, [](auto& /*manifest*/, auto& piece) { piece.set_first(1); }));
  EXPECT_TRUE(refused({"no whole model"}, [](auto& /*manifest*/, auto& piece) { piece.set_count(1); }));
  EXPECT_TRUE(refused({"no whole model"}, [](auto& /*manifest*/, auto& piece) { piece.set_period(0); }));
  EXPECT_TRUE(refused({"no whole model"}, [](auto& /*manifest*/, auto& piece) { piece.set_parameter(999); }));
}

TEST_F(Checkpoint, AnotherRecipeIsRefusedUnlessAllowedAndAnotherModelAlways) {
  const Doubles weights =
      continued({.precision = Precision("mxfp6")}, 1, {.settings = {{"the data", "old"}}}).weights;
  Precision other_rule("mxfp6");
  other_rule.set_scale_rule(ScaleRule::ceil);
  EXPECT_TRUE(
      fails_with({"`scale_rule`", "`allow_changes`"}, [&] { continued({.precision = other_rule}, 1); }));
  const EngineOptions changed{.precision = Precision("fp8-delayed"), .seed = 2};
  EXPECT_TRUE(fails_with(
      {"the data was old and is new", "`precision` was mxfp6 and is fp8-delayed", "`seed` was 1 and is 2"},
      [&] {
        continued(changed, 1, {.settings = {{"the data", "new"}}});
      }));
  TransformerConfig deeper = kTinyGpt2;
  deeper.layers = 3;
  EXPECT_TRUE(fails_with({"another model", "blocks.2"},
                         [&] { continued(changed, 1, {.allow_changes = true}, deeper); }));
  EXPECT_EQ(continued(changed, 1, {.allow_changes = true}).weights, weights);
  EXPECT_TRUE(std::isfinite(continued(changed, 2, {.allow_changes = true}).losses[0]));
  EXPECT_TRUE(mentions(said_, {"`seed` was 1 and is 2"}));
}

TEST_F(Checkpoint, AnEarlierRunsAreNeverMixedWithANewOnes) {
  continued({}, 2);
  TinyTraining fresh(kTinyGpt2, {});
  Checkpoints checkpoints(fresh.engine, at("run"));
  EXPECT_TRUE(fails_with({"earlier run"}, [&] { checkpoints.save(); }));
}

TEST_F(Checkpoint, SignalsMakeASaveDue) {
  TinyTraining training(kTinyGpt2, {});
  Checkpoints checkpoints(training.engine, at("run"),
                          {.every = 0, .on_note = [](const std::string& /*line*/) {}});
  for (const int signal : {0, SIGUSR1, 0}) {
    training.step();
    std::raise(signal);
    checkpoints.save_if_due();
  }
  training.step();
  std::raise(SIGTERM);
  EXPECT_TRUE(fails_with({"SIGTERM", "step-00000004"}, [&] { checkpoints.save_if_due(); }));
  EXPECT_EQ(listing(), "step-00000002 step-00000004 ");
}

using RanksWithCheckpoints = Workspace;

TEST_F(RanksWithCheckpoints, ResumeInAnyLayoutFromAnyOther) {
  const World world;
  const std::string folder = world.communicator().host_all_gather(at("run"))[0];
  const TransformerConfig config = awkward_model(Architecture::llama, world.size());
  EngineOptions options{.precision = Precision("fp32"), .optimizer = {.epsilon = 1e-5}};
  TinyTraining unbroken(config, options);
  Doubles saved;
  std::vector<Layout> layouts = every_layout(world.size());
  layouts.push_back(layouts[0]);
  for (const Layout& layout : layouts) {
    SCOPED_TRACE(describe(layout, world.size()));
    options.layout = layout;
    TinyTraining run(config, options);
    Checkpoints checkpoints(run.engine, folder, {.on_note = [](const std::string& /*line*/) {}});
    const int64_t step = checkpoints.resume_or_start();
    EXPECT_EQ(step, unbroken.engine.steps());
    EXPECT_EQ(run.engine.samples(), unbroken.engine.samples());
    EXPECT_TRUE(saved.empty() || weights_of(run.model) == saved);
    // If AdamW's moments were restored to the wrong elements, the weights would be off by about the learning
    // rate.
    saved = trace_of(run, step + 1).weights;
    EXPECT_TRUE(close(saved, trace_of(unbroken, step + 1).weights, 2e-5));
    checkpoints.save();
  }
}

}  // namespace
}  // namespace mantissa::test
