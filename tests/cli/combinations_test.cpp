// The optimisers and the recipes' fields, together with the features that came before them.
#include <random>

#include "core/files.h"
#include "tests/support/tiny_runs.h"

namespace mantissa::test {
namespace {

using Combinations = TinyRuns;

constexpr const char* kRecipes = R"(
recipe { name: "reset" base: "nvfp4-plus" osci_reset { start: 0.1 period: 5 window: 4 threshold: 1 } pull { start: 0.2 } }
recipe { name: "recent" base: "fp8-delayed" delayed_scaling { history: 2 margin: 1 } pull { strength: 10 start: 0.5 power: 1 } }
recipe { name: "sage" base: "mxfp4" attention { scores { left { format: "mxint8" rounding: "stochastic" } } key_gradient { right { format: "nvfp4" } rotation: 16 } smooth_keys: true } }
)";

TEST_F(Combinations, RandomOnesResumeToTheSameBits) {
  write("recipes.textproto", kRecipes);
  succeed(tiny("--steps 2 --out teacher"));
  std::mt19937 random(16);
  const auto any = [&](const Words& choices) { return " " + choices[random() % choices.size()]; };
  const Words precisions{"reset", "recent", "sage", "quartet2", "fp16", "qat-nvfp4", "fp32", "bf16-fast"};
  for (size_t trial = 0; trial < 12; ++trial) {
    std::string flags = "--config recipes.textproto --steps 6 --save-every 3 --precision " +
                        precisions[trial % precisions.size()];
    for (const Words& choices :
         {Words{"--optimizer muon", ""},
          {"--optimizer-state lean", "--optimizer-state lean", ""},
          {"--schedule wsd --cooldown 0.5", "--schedule linear", "--schedule constant"},
          {"--z-loss 1e-2", ""},
          {"--recompute", "--micro-batch 1", "--monitor 2", "--blocking-saves"},
          {"--arch llama", "--mlp-width 37 --dropout 0.1", "--arch gemma3 --sliding-window 5", "--arch qwen3",
           "--arch phi3 --sliding-window 9"},
          {"--teacher teacher/model", ""}})
      flags += any(choices);
    const std::string layout = any({"", "--shard full", "--shard optimizer", "--tensor-parallel 2"});
    const std::string command = (layout == " " ? "" : mpirun(2)) + tiny(flags + layout + " --out run");
    succeed(fmt::format("rm -rf run whole; {0} && cp -r run whole && {0} --resume --from-step 3", command));
    EXPECT_TRUE(same_files("run/model", "whole/model")) << command;
  }
}

// The checkpoint passes through other layouts, which take no step.
TEST_F(Combinations, LeanStateSurvivesResharding) {
  const std::string flags =
      "--steps 6 --save-every 3 --optimizer muon --optimizer-state lean --schedule constant --out run ";
  succeed(tiny(flags) + " && cp -r run whole");
  for (const char* layout : {"--shard full", "--tensor-parallel 2"}) {
    succeed("rm -rf run; cp -r whole run; " + mpirun(2) + tiny(flags + layout + " --resume"));
    EXPECT_TRUE(same_files("run/model", "whole/model")) << layout;
  }
}

TEST_F(Combinations, AResumeUnderOtherSettingsIsRefusedByName) {
  succeed(tiny("--steps 2 --out run"));
  for (const std::string change :
       {"--optimizer muon", "--optimizer-state lean", "--schedule linear", "--z-loss 0.1"})
    EXPECT_TRUE(
        run(tiny("--steps 4 --out run --resume " + change)).refused({change.substr(0, change.find(' '))}))
        << change;
  EXPECT_TRUE(run(tiny("--steps 4 --out run --resume --allow-changes --optimizer muon"))
                  .refused({"--optimizer", "--init"}));
  write("recipes.textproto", kRecipes);
  succeed(
      tiny("--steps 4 --out run --resume --allow-changes --optimizer-state lean --config recipes.textproto "
           "--precision reset"));
  succeed(tiny("--steps 6 --out run --resume --allow-changes"));
  EXPECT_TRUE(run(tiny("--optimizer muon --lora 4")).refused({"--optimizer", "LoRA"}));
  succeed(tiny("--steps 2 --qlora --precision quartet2 --optimizer-state lean"));
}

TEST_F(Combinations, LeanStateTakesHalfTheBytes) {
  const auto bytes_per_parameter = [&](const std::string& flags) {
    const Json plan = succeed("mantissa plan --json --width 512 " + flags).json(), &memory = plan["memory"];
    double held = 0;
    for (const char* part : {"weights", "masters", "moments", "gradients"})
      held += memory[part].get<double>();
    return held / plan["parameters"].get<double>();
  };
  EXPECT_NEAR(bytes_per_parameter(""), 18, 0.05);
  EXPECT_NEAR(bytes_per_parameter("--optimizer-state lean"), 9.125, 0.05);
  EXPECT_NEAR(bytes_per_parameter("--optimizer-state lean --optimizer muon"), 8.0625, 0.05);
}

TEST_F(Combinations, RecipesWhoseFieldsContradictEachOtherAreRefused) {
  for (const auto& [fields, words] : std::vector<std::pair<std::string, Words>>{
           {R"(base: "mxfp4" weight { scale_rule: "four-over-six" })", {"four-over-six", "NVFP4"}},
           {R"(base: "nvfp4" weight { scale_rule: "search" })", {"search", "blocks of 16"}},
           {R"(base: "nvfp4" gradient { scale_rule: "search" })", {"search", "stochastic"}},
           {R"(base: "quartet2" input { scale_rule: "ms-eden" })", {"ms-eden", "fresh_signs"}},
           {R"(base: "quartet2" input_gradient { fresh_signs: false })", {"ms-eden", "fresh_signs"}},
           {R"(base: "quartet2" forward { rotation: 16 })", {"backward_from_rounded", "rotation"}},
           {R"(base: "mxfp4" forward { rotation: 256 })", {"128", "256"}},
           {R"(base: "mxfp4" forward { fresh_signs: true } pull { strength: 1 })", {"pull", "fresh signs"}},
           {R"(osci_reset {})", {"osci_reset", "8 bits"}},
           {R"(base: "mxfp4" osci_reset { window: 200 })", {"window", "period"}},
           {R"(base: "mxfp4" fallback_tail: 0.1 fallback_blocks: 1)", {"fallback_blocks", "fallback_tail"}},
           {R"(base: "mxfp4" fallback_blocks: 2)", {"fallback_blocks is 2", "1 block"}},
           {R"(base: "fp8-current" delayed_scaling { margin: 1 })",
            {"delayed_scaling", "delayed tensor_scale"}},
           {R"(base: "fp8-delayed" delayed_scaling { history: 0 })", {"history"}},
           {R"(base: "fp8-delayed" delayed_scaling { history: 4 rule: "most-recent" })",
            {"most-recent", "history"}},
           {R"(attention { smooth_keys: true })", {"smooth_keys"}},
           {R"(attention { scores { left { format: "fp8" tensor_scale: "delayed" } } })",
            {"attention", "delayed"}}}) {
    write("own.textproto", "recipe { name: \"own\" " + fields + " }");
    EXPECT_TRUE(run(tiny("--config own.textproto --precision own --out run")).refused(words)) << fields;
    EXPECT_FALSE(exists(at("run")));
  }
}

}  // namespace
}  // namespace mantissa::test
