#include <algorithm>
#include "core/check.h"
#include "tests/support/workspace.h"

namespace mantissa::test {
namespace {

// The sizes of Llama 2 7B.
constexpr const char* kSevenBillion =
    "mantissa plan --arch llama --layers 32 --heads 32 --width 4096 --mlp-width 11008 --vocab 32000 "
    "--context 4096 ";

class Plan : public Workspace {
 protected:
  Plan() { write("text.txt", sample_text(3000)); }

  // Returns the peak memory of a real run, and checks that `mantissa plan` predicts it within 10%.
  double measured_peak(int ranks, const std::string& flags) const {
    const std::string all = "--data text.txt --threads 1 --steps 2 --save-every 0 --json " + flags;
    const double measured =
        run((ranks > 1 ? mpirun(ranks) : "") + "mantissa train " + all).json()["peak_bytes_per_rank"];
    const double planned =
        run(fmt::format("mantissa plan --ranks {} {}", ranks, all)).json()["peak_bytes_per_rank"];
    EXPECT_NEAR(planned / measured, 1, 0.1) << flags;
    return measured;
  }
};

TEST_F(Plan, PredictsAPeakThatFallsWithEachStage) {
  Doubles peaks;
  for (const char* layout : {"none", "optimizer", "gradients", "full", "full --recompute"})
    peaks.push_back(measured_peak(2, std::string("--shard ") + layout));
  for (size_t stage = 1; stage < peaks.size(); ++stage) EXPECT_LT(peaks[stage], peaks[stage - 1]) << stage;
  EXPECT_LT(measured_peak(2, "--tensor-parallel 2 --micro-batch 6"), peaks[0]);
}

TEST_F(Plan, PredictsThePeakOfOtherModelsAndPrecisions) {
  measured_peak(1, "--precision fp32");
  write("own.textproto", R"(recipe { name: "own" attention { scores { left { format: "mxint8" } } } })");
  measured_peak(1, "--config own.textproto --precision own --layers 1 --context 256 --batch 1 --width 32");
  measured_peak(1, "--optimizer-state lean --width 256 --batch 1");
  measured_peak(2, "--optimizer muon --width 256 --batch 2 --shard optimizer");
  measured_peak(1, "--optimizer muon --optimizer-state lean --precision nvfp4-plus");
  measured_peak(1, "--precision bf16-fast --vocab 5000");
  measured_peak(1, "--precision fp8-fast --vocab 5000");
  measured_peak(1, "--precision mxfp4-mxfp6 --arch llama --kv-heads 2 --vocab 5000");
  measured_peak(4, "--precision fp8-delayed --width 256 --batch 2 --shard full --tensor-parallel 2");
}

TEST_F(Plan, PredictsThePeakInEveryAxis) {
  measured_peak(4, "--pipeline-parallel 4 --layers 8 --batch 8 --micro-batch 1 --eval-tokens 64");
  measured_peak(2, "--pipeline-parallel 2 --virtual-stages 2 --recompute --eval-tokens 64");
  measured_peak(4, "--context-parallel 4 --context 256 --batch 2 --arch llama --kv-heads 2 --eval-tokens 64");
  measured_peak(2, "--tensor-parallel 2 --sequence-parallel --vocab 2000 --eval-tokens 64");
  measured_peak(1, "--experts 8 --arch llama --precision mxfp8 --eval-tokens 64");
  measured_peak(4, "--experts 8 --expert-parallel 2 --shard full --eval-tokens 64");
}

TEST_F(Plan, CountsBubblesAndTheLinksBetweenNodes) {
  const auto estimate = [&](const std::string& flags) {
    return run(kSevenBillion + ("--json --micro-batch 1 " + flags)).json()["roofline"];
  };
  const auto bubble = [&](const std::string& flags) {
    const Json row = estimate("--ranks 4 --pipeline-parallel 4 " + flags);
    return row["bubble_ms"].get<double>() / row["compute_ms"].get<double>();
  };
  EXPECT_NEAR(bubble("--batch 32"), 3.0 / 32, 0.005);
  EXPECT_NEAR(bubble("--batch 32 --virtual-stages 4"), 3.0 / 128, 0.002);
  const auto wire = [&](int ranks) {
    return estimate(fmt::format("--batch 1 --ranks {0} --context-parallel {0} --gpu h100", ranks));
  };
  EXPECT_GT(wire(16)["wire_ms"], wire(8)["wire_ms"]);
}

TEST_F(Plan, SearchesEveryAxis) {
  const auto cheapest = [&](const std::string& flags) {
    const std::string command =
        "mantissa plan --json --arch llama --kv-heads 8 --vocab 128256 " + flags + " ";
    const Json best = run(command).json()["cheapest"];
    EXPECT_EQ(run(command + best["flags"].get<std::string>()).json()["roofline"], best);
    return best["flags"].get<std::string>();
  };
  EXPECT_TRUE(mentions(cheapest("--layers 126 --heads 128 --width 16384 --mlp-width 53248 --context 8192 "
                                "--batch 2048 --ranks 16384"),
                       {"--tensor-parallel"}));
  EXPECT_TRUE(mentions(cheapest("--layers 32 --heads 32 --width 4096 --context 131072 --batch 1 --ranks 32"),
                       {"--context-parallel"}));
  EXPECT_TRUE(mentions(
      cheapest("--layers 32 --heads 32 --width 4096 --experts 64 --context 4096 --batch 512 --ranks 256"),
      {"--expert-parallel"}));
}

TEST_F(Plan, GivesTheTextbookFiguresForALargeModel) {
  const Json plan =
      run(kSevenBillion + std::string("--batch 1024 --ranks 1024 --shard optimizer --gpu H100 --json"))
          .json();
  constexpr double kParameters = 6738415616;
  EXPECT_EQ(plan["parameters"], kParameters);
  EXPECT_NEAR(plan["memory"]["moments"].get<double>() / (8 * kParameters / 1024), 1, 1e-3);
  EXPECT_NEAR(plan["memory"]["weights"].get<double>() / (2 * kParameters), 1, 1e-3);
  EXPECT_NEAR(plan["wire_bytes_per_step"].get<double>() / (6 * kParameters), 1, 2e-3);
  // The baseline is 6 FLOPs per parameter and token. Attention and the memory-bound kernels add about a
  // fifth.
  EXPECT_NEAR(plan["roofline"]["compute_ms"].get<double>() / (6 * kParameters * 4096 / 989e9), 1.2, 0.15);
  const Json& bf16 = *std::ranges::find(plan["serving"], "bf16",
                                        [](const Json& row) { return row["format"].get<std::string>(); });
  EXPECT_EQ(bf16["weight_bytes"], 2 * kParameters);
  EXPECT_EQ(bf16["kv_cache_bytes_per_sequence"], 4096.0 * (512 << 10));
  EXPECT_NEAR(bf16["compute_bound_batch"].get<double>() / (989 / 3.35), 1.1, 0.05);
}

TEST_F(Plan, FindsALayoutThatFitsOrSaysThatNoneDoes) {
  const std::string command = kSevenBillion + std::string("--batch 64 --gpu a100 ");
  const Json plan = run(command + "--ranks 8 --json").json();
  EXPECT_EQ(plan["roofline"]["fits"], false);
  const Json taken = run(command + "--ranks 8 --json " + plan["cheapest"]["flags"].get<std::string>()).json();
  EXPECT_EQ(taken["roofline"], plan["cheapest"]);
  EXPECT_LT(taken["peak_bytes_per_rank"], 80e9);
  EXPECT_TRUE(mentions(run(command).out, {"estimates", "does not fit", "no layout fits"}));
  EXPECT_EQ(run("mantissa plan --json").json()["cheapest"]["flags"], "--shard none");
}

TEST_F(Plan, RefusesWhatTrainWould) {
  EXPECT_TRUE(run("mantissa plan --ranks 12 --heads 8 --tensor-parallel 3")
                  .refused({"--tensor-parallel 3", "12 ranks", "8 heads", "1, 2, 4"}));
  EXPECT_TRUE(run("mantissa plan --gpu v100").refused({"--gpu", "h200"}));
  EXPECT_TRUE(run("mantissa plan --shard zero").refused({"--shard", "gradients"}));
  EXPECT_TRUE(run("mantissa plan --ranks 0").refused({"--ranks"}));
}

// Llama 3's 8B has 6.98e9 weights in its blocks and 0.53e9 in its head, and 65,536 keys and values for a
// token.
TEST_F(Plan, RecommendsFormatsByWhatLimitsDecoding) {
  const auto advice = [&](const std::string& flags) {
    return run("mantissa plan --json --arch llama --layers 32 --heads 32 --kv-heads 8 --width 4096 "
               "--mlp-width 14336 --vocab 128256 " +
               flags)
        .json()["decoding"];
  };
  const auto formats = [&](const std::string& flags) {
    const Json best = advice(flags)["recommended"];
    return best.is_null() ? Words() : Words{best["weights"], best["activations"], best["kv_cache"]};
  };
  EXPECT_NEAR(advice("--batch 1 --context 1024")["choices"][0]["tokens_per_s"],
              3350e9 / (2 * (6.98e9 + 0.525e9 + 1024 * 65536)), 1);
  EXPECT_EQ(formats("--batch 1 --context 1024"), Words({"int4", "bf16", "bf16"}));
  EXPECT_EQ(formats("--batch 512 --context 16"), Words({"fp8", "fp8", "bf16"}));
  EXPECT_EQ(formats("--batch 512 --context 64 --gpu b200")[0], "nvfp4");
  EXPECT_EQ(formats("--batch 16 --context 32768")[2], "fp8");
  EXPECT_EQ(formats("--batch 48 --context 32768")[2], "fp4");
  EXPECT_EQ(formats("--batch 512 --context 32768"), Words());
}

}  // namespace
}  // namespace mantissa::test
