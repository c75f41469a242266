// Tests precisions that users define in a config file.
#include "core/check.h"
#include "tests/support/workspace.h"

namespace mantissa::test {
namespace {

class OwnRecipe : public Workspace {
 protected:
  OwnRecipe() { write("text.txt", sample_text(3000)); }

  Outcome train(const std::string& config, const std::string& flags) const {
    write("own.textproto", config);
    return run(
        "mantissa train --layers 2 --heads 2 --width 32 --context 16 --batch 4 --warmup 1 --steps 6 --data "
        "text.txt --json --config own.textproto " +
        flags);
  }
};

TEST_F(OwnRecipe, SpelledOutItTrainsAsThePresetDoes) {
  const std::string config = R"(
    recipe {
      name: "by hand"
      input { format: "nvfp4" }
      weight { format: "e2m1" block: "16X16" block_scale: "e4m3" tensor_scale: "current" }
      gradient { format: "NVFP4" rounding: "stochastic" }
      weight_gradient { rotation: 16 }
      override { layers: "blocks.1.mlp_out" base: "bf16" }
    })";
  EXPECT_EQ(train(config, "--precision 'By Hand' --out own").json()["val_loss"],
            train(config, "--precision nvfp4 --out preset").json()["val_loss"]);
  const auto evaluated = [&](const std::string& flags) {
    return run("mantissa eval --model own/model --data text.txt --json " + flags).json()["loss"];
  };
  EXPECT_EQ(evaluated("--config own/config.textproto --precision 'by hand'"), evaluated("--precision nvfp4"));
  EXPECT_TRUE(mentions(run("mantissa formats 'by hand' --config own.textproto").out,
                       {"16x16", "stochastic", "blocks.1.mlp_out"}));
}

TEST_F(OwnRecipe, EachPartOfTheFastPresetsIsAField) {
  const std::string config = R"(
    recipe { name: "sixteen" logits: "BF16" residual: "bf16" gemm_epilogues: true }
    recipe {
      name: "eight" base: "fp8-delayed" logits: "bf16" residual: "bf16" quantized_head: true
      forward { fast_accumulation: true }
    }
    recipe { name: "careful" base: "fp8-fast" logits: "fp32" })";
  const auto loss = [&](const std::string& name) {
    return train(config, fmt::format("--precision {0} --out {0}", name)).json()["val_loss"];
  };
  EXPECT_EQ(loss("sixteen"), loss("bf16-fast"));
  const Json fast = loss("fp8-fast");
  EXPECT_EQ(loss("eight"), fast);
  EXPECT_NE(loss("careful"), fast);
  EXPECT_TRUE(
      mentions(run("mantissa formats fp8-fast").out, {"logits in bf16", "the head", "fast accumulation"}));
  EXPECT_TRUE(
      train(R"(recipe { name: "careful" base: "fp8-fast" })", "--precision careful --out careful --resume")
          .refused({"the recipe's logits was fp32 and is bf16"}));
}

TEST_F(OwnRecipe, AQuantisedHeadFollowsOverridesAndExclusions) {
  const std::string config = R"(
    recipe { name: "plain" base: "fp8-fast" quantized_head: false }
    recipe { name: "back" base: "fp8-fast" override { base: "bf16" } }
    recipe { name: "sixteen" logits: "bf16" residual: "bf16" })";
  int runs = 0;
  const auto loss_of = [&](const std::string& flags) {
    return train(config, fmt::format("--out run{} --precision {}", ++runs, flags)).json()["val_loss"];
  };
  EXPECT_EQ(loss_of("fp8-fast --exclude head"), loss_of("plain"));
  EXPECT_EQ(loss_of("back"), loss_of("sixteen"));
  EXPECT_TRUE(
      mentions(train(config, "--precision fp8-fast").err, {"8 layers and the head", "logits in bf16"}));
}

TEST_F(OwnRecipe, AResumeCrossesASwitchBitForBit) {
  const std::string config =
      R"(precision: "late" min_lr: 1e-3 recipe { name: "late" base: "mxfp4" override { from_step: 4 base: "fp8-delayed" } })";
  const Outcome unbroken = train(config, "--out unbroken");
  EXPECT_TRUE(mentions(unbroken.err, {"8 layers from step 4", "rotated by 32"}));
  for (const int steps : {2, 3, 4, 6})
    train(config, fmt::format("--out run --resume --steps {}", steps)).json();
  EXPECT_EQ(metrics("run", "grad_norm"), metrics("unbroken", "grad_norm"));
  EXPECT_TRUE(
      train(R"(precision: "late" min_lr: 1e-3 recipe { name: "late" base: "mxfp4" })", "--out run --resume")
          .refused({"the recipe of --precision"}));
}

TEST_F(OwnRecipe, OneThatContradictsItselfIsRefused) {
  for (const auto& [body, words] : std::vector<std::pair<std::string, Words>>{
           {R"(base: "mine")", {"unknown precision 'mine'"}},
           {R"(forward { gradient { format: "fp8" } })",
            {"forward multiplies only the input and the weight"}},
           {R"(weight { format: "fp8" scale_rule: "ceil" })", {"scale_rule needs e8m0"}},
           {R"(weight { tensor_scale: "delayed" })", {"8 bits or fewer"}},
           {R"(weight { format: "e4m3" block: "32" })", {"needs a block scale"}},
           {R"(weight { format: "mxfp4" block: "0x4" })", {"'0x4'"}},
           {R"(weight { rounding: "up" })", {"rounding 'up'", "stochastic"}},
           {R"(forward { rotation: 24 })", {"power of two", "24"}},
           {R"(forward { fresh_signs: true })", {"needs a rotation"}},
           {R"(base: "fp32" masters: false)", {"without masters"}},
           {R"(base: "mxfp4-mxfp6-plus" forward { rotation: 32 fresh_signs: true })",
            {"pull", "fresh signs"}},
           {R"(fallback_tail: 2)", {"fallback_tail"}},
           {R"(logits: "fp16")", {"logits is fp16", "bf16"}},
           {R"(base: "fp32" residual: "bf16")", {"residual is bf16"}},
           {R"(residual: "fp8")", {"residual 'fp8'", "bf16"}},
           {R"(base: "qat-int4" quantized_head: true)", {"quantized_head"}},
           {R"(base: "mxfp8" forward { fast_accumulation: true })", {"fast_accumulation needs FP8"}},
           {R"(override { from_step: 0 })", {"from_step"}},
           {R"(} recipe { name: "MINE")", {"defined twice"}},
           {R"(} recipe { name: "bf16")", {"a preset has that name"}},
           {R"(} recipe { name: "\xff")", {"UTF-8"}},
           {R"(} recipe {)", {"needs a name"}}}) {
    const Outcome outcome = train(fmt::format(R"(recipe {{ name: "mine" {} }})", body), "--out run");
    EXPECT_TRUE(outcome.refused(words)) << body;
    EXPECT_TRUE(mentions(outcome.err, {"the recipe '"}));
    EXPECT_FALSE(exists(at("run")));
  }
}

}  // namespace
}  // namespace mantissa::test
