// `compare` with --vary, --jobs, --until-interval and --token-cost.
#include "core/files.h"
#include "tests/support/tiny_runs.h"

namespace mantissa::test {
namespace {

class Studies : public TinyRuns {
 protected:
  static std::string compare(const std::string& flags) {
    return tiny("--steps 6 --json " + flags, "compare");
  }
  Json lone(const std::string& flags, const std::string& launcher = "") {
    return succeed(launcher + tiny("--json " + flags)).json()["val_loss"];
  }
};

TEST_F(Studies, VaryTrainsEachCombinationAsALoneRunAndPairsWithinIt) {
  const std::string command = compare(
      "--precisions bf16,mxfp4 --seeds 2 --first-seed 5 --out study --vary mlp_width=32,48 --vary "
      "lr=1e-3,0.01");
  const Json json = succeed(command).json(), &results = json["results"];
  ASSERT_EQ(results.size(), 8);
  EXPECT_EQ(results[7]["precision"], "mxfp4");
  EXPECT_EQ(results[7]["settings"], (Json{{"mlp-width", 48}, {"lr", 0.01}}));
  EXPECT_EQ(results[7]["val_losses"][1],
            lone("--steps 6 --precision mxfp4 --seed 6 --mlp-width 48 --lr 0.01"));
  EXPECT_TRUE(exists(at("study/mlp-width=48/lr=0.01/mxfp4/seed-6/summary.json")));
  const auto gap = [&](int row, int base) {
    const auto ratio = [&](int seed) {
      return results[row]["val_losses"][seed].get<double>() / results[base]["val_losses"][seed].get<double>();
    };
    return 50 * (ratio(0) + ratio(1) - 2);
  };
  EXPECT_EQ(results[6]["gap_percent"], 0);
  EXPECT_NEAR(results[7]["gap_percent"], gap(7, 6), 1e-9);
  EXPECT_NEAR(results[7]["gap_to_first_settings_percent"], gap(7, 1), 1e-9);
  ASSERT_EQ(json["at_best_lr"].size(), 4);
  EXPECT_EQ(json["at_best_lr"][3]["val_losses"], results[7]["val_losses"]);
  EXPECT_TRUE(
      mentions(read_text(at("study/report.html")), {"mxfp4, mlp-width=48, lr=0.01", "own lowest mean loss"}));
  EXPECT_TRUE(mentions(read_text(at("study/results.csv")), {",mlp-width,lr\n", ",48,0.01\n"}));
  EXPECT_TRUE(mentions(succeed("mantissa report study --baseline mxfp4").out, {"own best rate"}));

  EXPECT_TRUE(mentions(succeed(command + ",0.003").err, {"holds 16 of the 24 runs"}));
  EXPECT_TRUE(run(command).refused({"--vary", "leave out"}));
  EXPECT_EQ(
      succeed("mantissa compare --config study/config.textproto --out study --json").json()["results"].size(),
      12);
}

TEST_F(Studies, VaryReachesTheDataAndTheRecipes) {
  write("other.txt", sample_text(2000));
  const Json results =
      succeed(
          compare(
              "--precisions mxfp6 --seeds 1 --vary data=text.txt,./other.txt --vary scale-rule=floor,ceil"))
          .json()["results"];
  EXPECT_NE(results[3]["val_losses"], results[2]["val_losses"]);
  succeed("mv other.txt text.txt");
  EXPECT_EQ(results[3]["val_losses"][0], lone("--steps 6 --precision mxfp6 --scale-rule ceil"));
}

TEST_F(Studies, AComparisonOfVersionTwoGoesOn) {
  copy_fixture("v2/comparison", "study");
  const Json stored = read_json_object(at("study/compare.json"));
  EXPECT_EQ(succeed("mantissa report study --json").json()["results"], stored["results"]);
  const Outcome outcome =
      succeed("cd study && mantissa compare --config config.textproto --seeds 2 --out . --json");
  EXPECT_TRUE(mentions(outcome.err, {"4 of the 8 runs already"}));
  EXPECT_EQ(outcome.json()["results"][1]["val_losses"][0], stored["results"][1]["val_losses"][0]);
}

TEST_F(Studies, BadListsAreRefusedBeforeTheFirstRun) {
  for (const auto& [flags, words] :
       std::vector<std::pair<std::string, Words>>{{"--vary rate=1,2", {"--vary", "rate"}},
                                                  {"--vary lr", {"--vary", "lr=1e-3,3e-3"}},
                                                  {"--vary lr=", {"--vary lr", "no values"}},
                                                  {"--vary lr=1e-3,fast", {"--vary lr", "fast"}},
                                                  {"--vary lr=1e-3,-1", {"lr=-1", "--lr"}},
                                                  {"--vary lr=1e-3,0.001", {"twice"}},
                                                  {"--vary lr=1 lr=2", {"--lr twice"}},
                                                  {"--vary heads=2,7", {"heads=7"}},
                                                  {"--vary optimizer=adamw,lion", {"lion", "muon"}},
                                                  {"--vary z-loss=0,-1", {"--z-loss"}},
                                                  {"--vary data=text.txt,absent.txt", {"absent.txt"}},
                                                  {"--vary seed=1,2", {"--seeds"}},
                                                  {"--vary out=a,b", {"--out"}},
                                                  {"--vary seeds=1,2", {"seeds"}},
                                                  {"--vary optimizer=muon,Muon", {"twice"}},
                                                  {"--token-cost --warmup 3", {"--token-cost", "--warmup"}},
                                                  {"--jobs 0", {"--jobs"}},
                                                  {"--until-interval 0", {"--until-interval"}},
                                                  {"--first-seed -1", {"--first-seed"}}}) {
    EXPECT_TRUE(run(compare("--precisions bf16 --out study " + flags)).refused(words)) << flags;
    EXPECT_FALSE(exists(at("study"))) << flags;
  }
  EXPECT_TRUE(run(mpirun(3) + compare("--precisions bf16 --jobs 2")).refused({"--jobs", "3 ranks"}));
}

TEST_F(Studies, JobsGiveTheBitsOfLoneRunsOnTheirShare) {
  const auto losses = [&](const std::string& launcher, const std::string& flags) {
    const Json json = succeed(launcher + compare("--precisions fp32,nvfp4 --seeds 2 " + flags)).json();
    return Json{json["results"][0]["val_losses"], json["results"][1]["val_losses"]};
  };
  const Json expected = losses("", "--out one");
  EXPECT_EQ(losses("", "--jobs 3 --out forked"), expected);
  EXPECT_EQ(losses(mpirun(2), "--jobs 2 --out ranks"), expected);
  EXPECT_EQ(losses(mpirun(4), "--jobs 2 --shard full")[1][1],
            lone("--steps 6 --precision nvfp4 --seed 2 --shard full", mpirun(2)));
  EXPECT_EQ(run("ls -A forked").out, run("ls -A one").out);
}

TEST_F(Studies, ForkedJobsSaveOnSigtermAndGoOn) {
  const std::string command =
      tiny("--steps 400 --precisions bf16 --seeds 2 --jobs 2 --json --out study", "compare");
  const Outcome stopped = run(command +
                              " & job=$!; timeout 30 sh -c 'until [ -s study/bf16/seed-1/metrics.jsonl -a -s "
                              "study/bf16/seed-2/metrics.jsonl ]; do :; done'; kill $job; wait $job");
  EXPECT_TRUE(stopped.refused({"SIGTERM"}));
  const Outcome continued = succeed(command);
  EXPECT_TRUE(mentions(continued.err, {"resumed from"}));
  EXPECT_EQ(continued.json()["results"][0]["val_losses"][1], lone("--steps 400 --seed 2"));
}

TEST_F(Studies, AFailedJobStopsTheOthersAndSaysWhy) {
  succeed(compare("--precisions bf16 --seeds 1 --out study"));
  write("study/bf16/seed-3", "in the way");
  EXPECT_TRUE(run(compare("--precisions bf16 --seeds 4 --jobs 2 --out study")).refused({"seed-3"}));
}

TEST_F(Studies, SeedsStopOnceTheIntervalsAreNarrow) {
  const std::string command = compare("--precisions fp32,bf16 --jobs 2 --out study ");
  const Json loose = succeed(command + "--until-interval 50").json();
  EXPECT_EQ(loose["seeds"], 8);
  EXPECT_EQ(loose["interval_reached"], true);
  EXPECT_FALSE(exists(at("study/fp32/seed-30")));
  const Outcome tight = succeed(command + "--until-interval 1e-9 --seeds 10");
  EXPECT_EQ(tight.json()["seeds"], 10);
  EXPECT_EQ(tight.json()["interval_reached"], false);
  EXPECT_TRUE(mentions(tight.err, {"still wider"}));
  EXPECT_TRUE(mentions(run(compare("--precisions fp32,bf16 --seeds 1 --within 1")).err,
                       {"Do not add seeds one by one", "--until-interval"}));
}

TEST_F(Studies, TokenCostTrainsTheBaselineAtThreeLengths) {
  const Json results =
      succeed(compare("--precisions fp32,mxfp4 --seeds 1 --token-cost --out study")).json()["results"];
  ASSERT_EQ(results.size(), 2);
  const double once = results[0]["val_losses"][0], own = results[1]["val_losses"][0];
  const double other = lone(own > once ? "--precision fp32 --steps 3" : "--precision fp32 --steps 12");
  EXPECT_NEAR(results[1]["token_multiplier"], std::exp2((own - once) / std::abs(other - once)), 1e-9);
}

}  // namespace
}  // namespace mantissa::test
