// Pipelines, sequence, context and expert parallelism, and mixtures of experts, from the command line.
#include <numeric>

#include "tests/support/fixture_models.h"
#include "tests/support/tiny_runs.h"

namespace mantissa::test {
namespace {

class Axes : public TinyRuns {
 protected:
  static std::string mixture(const std::string& flags, const std::string& command = "train") {
    return fmt::format(
        "mantissa {} --layers 4 --heads 4 --width 32 --mlp-width 32 --experts 4 --context 16 --batch 5 "
        "--warmup 2 "
        "--eval-tokens 64 --threads 1 --data text.txt {}",
        command, flags);
  }
};

TEST_F(Axes, ACheckpointPassesThroughEveryLayoutUnchanged) {
  const std::string flags =
      "--steps 4 --save-every 2 --optimizer muon --precision fp8-delayed --monitor 2 --report --out run ";
  const std::string first =
      mpirun(4) +
      mixture(flags + "--pipeline-parallel 2 --virtual-stages 2 --expert-parallel 2 --shard full");
  succeed(fmt::format("{0} && cp -r run whole && {0} --resume --from-step 2", first));
  EXPECT_TRUE(same_files("run/model", "whole/model"));
  EXPECT_EQ(lines_with("run", "rounding").back()["rounding"].size(), 4 * (2 + 2 * 4));
  // Each layout loads the last one's checkpoint, saves its model, and then takes a step and saves a
  // checkpoint.
  int64_t steps = 4;
  for (const auto& [ranks, layout] :
       {std::pair(4, "--tensor-parallel 2 --sequence-parallel --context-parallel 2 --shard optimizer"),
        {3, "--pipeline-parallel 3"},
        {1, ""}}) {
    const auto resume = [&, size = ranks, own = layout](int64_t until) {
      return mpirun(size) +
             mixture(fmt::format("--optimizer muon --precision fp8-delayed --out run --resume --steps {} {}",
                                 until, own));
    };
    succeed("rm -r whole; mv run/model whole; " + resume(steps));
    EXPECT_TRUE(same_files("run/model", "whole")) << layout;
    succeed(resume(++steps));
  }
  succeed("mantissa eval --data text.txt --model run/checkpoints/step-00000007");
}

TEST_F(Axes, MonitorsAndNonFiniteValuesSpanTheStages) {
  succeed(mixture("--steps 1 --precision fp32 --monitor 1 --out one"));
  succeed(
      mpirun(4) +
      mixture("--steps 1 --precision fp32 --monitor 1 --pipeline-parallel 2 --expert-parallel 2 --out four"));
  const Json expected = lines_with("one", "layers")[0]["layers"],
             found = lines_with("four", "layers")[0]["layers"];
  for (const auto& [name, layer] : expected.items())
    EXPECT_NEAR(found[name]["grad_norm"], layer["grad_norm"], 1e-4 * layer["grad_norm"].get<double>())
        << name;
  EXPECT_TRUE(
      mentions(run(mpirun(2) + mixture("--pipeline-parallel 2 --precision fp16 --lr 1e9 --max-skips 2")).err,
               {"non-finite tensor is"}));
}

TEST_F(Axes, ALayoutThatCannotWorkIsRefusedWithSizesThatWould) {
  for (const auto& [flags, words] : std::vector<std::pair<std::string, Words>>{
           {"--ranks 6 --pipeline-parallel 6", {"--pipeline-parallel 6", "4 layers", "1, 2, 3"}},
           {"--ranks 6 --pipeline-parallel 4", {"--pipeline-parallel 4", "6 ranks", "1, 2, 3"}},
           {"--pipeline-parallel 0", {"--pipeline-parallel 0"}},
           {"--ranks 2 --pipeline-parallel 2 --virtual-stages 3", {"--virtual-stages 3", "1 to 2"}},
           {"--ranks 6 --context-parallel 3", {"--context-parallel 3", "4 query heads", "1, 2"}},
           {"--ranks 6 --context-parallel 3 --arch llama --heads 6 --kv-heads 2 --width 48",
            {"2 key heads", "1, 2, 6"}},
           {"--ranks 6 --expert-parallel 3 --experts 8", {"--expert-parallel 3", "8 experts", "1, 2"}},
           {"--ranks 2 --expert-parallel 2", {"--expert-parallel 2", "--experts"}},
           {"--experts 2 --active-experts 3", {"--active-experts", "2"}},
           {"--experts -1", {"--experts"}}})
    EXPECT_TRUE(run("mantissa plan " + flags).refused(words)) << flags;
  EXPECT_TRUE(
      run(mpirun(2) + tiny("--pipeline-parallel 2 --out run")).refused({"--pipeline-parallel 2", "1 layer"}));
  EXPECT_FALSE(exists(at("run")));
  EXPECT_TRUE(
      mentions(succeed(tiny("--steps 1 --sequence-parallel --virtual-stages 2 --active-experts 1")).err,
               {"--sequence-parallel has no effect", "--virtual-stages has no effect",
                "--active-experts has no effect"}));
}

TEST_F(Axes, ARankThatStallsIsNamed) {
  for (const char* layout : {"--pipeline-parallel 2", "--expert-parallel 2 --context-parallel 2"}) {
    const std::string command = mixture(fmt::format("--steps 1000000 --timeout 1 --out run {}", layout));
    const Outcome outcome =
        run(fmt::format("rm -rf run; {0} sh -c 'echo $$ >pid$OMPI_COMM_WORLD_RANK; exec {1}' & job=$!; "
                        "timeout 30 sh -c 'until [ -s run/metrics.jsonl ]; do sleep 0.05; done'; kill -STOP "
                        "$(cat pid1); wait $job",
                        mpirun(2), command));
    EXPECT_NE(outcome.status, 0);
    EXPECT_TRUE(mentions(outcome.err, {"rank 1 on", "has stalled"})) << layout;
  }
}

TEST_F(Axes, AMixtureTrainsQuantisesAndGenerates) {
  for (const auto& [arch, type] :
       {std::pair("llama", "mixtral"), {"qwen3", "qwen3_moe"}, {"gpt2", "mantissa_moe"}}) {
    SCOPED_TRACE(arch);
    succeed("rm -rf run packed; " +
            mixture(fmt::format("--arch {} --steps 30 --lr 1e-2 --precision fp32 --out run", arch)));
    EXPECT_EQ(read_json_object(at("run/model/config.json"))["model_type"], type);
    const auto loss_of = [&](const std::string& model) {
      return succeed("mantissa eval --json --data text.txt --model " + model).json()["loss"].get<double>();
    };
    const double loss = loss_of("run/model");
    EXPECT_EQ(loss, loss_of("run/checkpoints/step-00000030"));
    succeed("mantissa quantize --model run/model --format int8 --method gptq --data text.txt --out packed");
    EXPECT_NEAR(loss_of("packed"), loss, 0.01);
    succeed("mantissa generate --model packed --prompt The --tokens 5");
    succeed(fmt::format("mantissa plan --init run/model --arch {}", arch));
  }
  const Json step = lines_with("run", "expert_load")[0];
  const std::vector<int64_t> tokens = step["expert_load"]["blocks.3.experts"];
  EXPECT_EQ(std::reduce(tokens.begin(), tokens.end()), 5 * 16 * 2);
  EXPECT_GE(step["max_expert_load"].get<double>(), static_cast<double>(std::ranges::max(tokens)) / 40);
  EXPECT_TRUE(
      run("mantissa export --model run/model --gguf f16 --out model.gguf").refused({"experts", "GGUF"}));

  const Json results =
      succeed("mantissa probe --json --model run/model --data text.txt --precisions fp32,bf16,mxfp4")
          .json()["results"];
  EXPECT_EQ(results[0]["routing_flips"], 0);
  EXPECT_GT(results[2]["routing_flips"], results[1]["routing_flips"]);
}

// Calibration text of nearly one token leaves some experts with no statistics.
TEST_F(Axes, EveryMethodCompressesAMixtureWithIdleExperts) {
  write("short.txt", std::string(100, '\1') + "\2\3\4\5\6\7\10\11" + std::string(100, '\1'));
  for (const char* flags : {"--method gptq --format int4", "--method awq --format int4",
                            "--method yaqa --format int4", "--method smoothquant --format int8"}) {
    succeed(
        fmt::format("rm -rf packed; mantissa quantize --model {} --data short.txt --out packed {} && "
                    "mantissa eval --model packed --data short.txt",
                    fixture("mixtral"), flags));
  }
}

}  // namespace
}  // namespace mantissa::test
