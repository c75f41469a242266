// The statistics of comparisons: when to stop adding seeds, each precision's best rate, and gaps in tokens.
#include <random>

#include "analysis/comparison.h"
#include "tests/support/expectations.h"

namespace mantissa::test {
namespace {

using analysis::Comparison;
using analysis::Contender;
using analysis::RunRecord;

std::vector<RunRecord> runs_with(const Doubles& losses) {
  std::vector<RunRecord> runs(losses.size());
  for (size_t seed = 0; RunRecord & run : runs) run.val_loss = losses[seed++];
  return runs;
}

Comparison with_gaps(const Doubles& gaps, double width) {
  Doubles losses = gaps;
  for (double& loss : losses) loss += 100;
  return {.contenders = {{"base", runs_with(Doubles(gaps.size(), 100))}, {"other", runs_with(losses)}},
          .until_interval = width,
          .confidence = analysis::kConfidenceWhenStopping};
}

TEST(UntilInterval, KeepsItsCoverageWhateverTheNoise) {
  std::mt19937 random(1);
  constexpr int kStudies = 3000;
  for (const double deviation : {0.1, 0.25, 0.35, 0.46}) {
    int covered = 0;
    for (int study = 0; study < kStudies; ++study) {
      Doubles gaps(48);
      for (double& gap : gaps) gap = std::normal_distribution(0.3, deviation)(random);
      Comparison comparison = with_gaps(gaps, 0.2);
      comparison.stop_where_narrow();
      const auto [low, high] = *comparison.gap(comparison.contenders[1]).interval;
      covered += low <= 0.3 && 0.3 <= high ? 1 : 0;
    }
    EXPECT_GT(covered, 0.942 * kStudies) << deviation;  // 95% less two standard errors
  }
}

TEST(UntilInterval, CountsSeedsInTheirOrderFromEightOn) {
  Comparison quiet = with_gaps(Doubles(12, 1), 0.2);
  Comparison waiting = quiet;
  EXPECT_TRUE(quiet.stop_where_narrow());
  EXPECT_EQ(quiet.seeds(), 8);
  waiting.contenders[1].runs[2] = {.has_ended = false};
  EXPECT_FALSE(waiting.stop_where_narrow());
  EXPECT_EQ(waiting.seeds(), 12);
  // Student's t for 97% with 7 degrees of freedom is 2.7146.
  const Comparison alternating = with_gaps({1, -1, 1, -1, 1, -1, 1, -1}, 1.02);
  EXPECT_NEAR(alternating.gap(alternating.contenders[1]).interval->high, 2.7146 / std::sqrt(7), 1e-4);
  EXPECT_FALSE(alternating.is_narrow());
}

TEST(BestRates, PairEachPrecisionsOwnBestWithTheBaselines) {
  const auto at = [](const char* precision, const char* rate, size_t cell, const Doubles& losses) {
    return Contender{precision, runs_with(losses), {}, {{"lr", rate}}, cell};
  };
  Comparison all{{at("base", "1", 0, {2.2, 2.4}), at("low", "1", 0, {2.1, 2.31}),
                  at("base", "2", 1, {2, 2.2}), at("low", "2", 1, {2.3, 2.5}), at("base", "4", 2, {3, 3}),
                  at("low", "4", 2, {1, NAN})}};
  all.contenders[5].runs[1].divergence = "overflow";
  EXPECT_NEAR(all.gap(all.contenders[3]).mean, 50 * (0.3 / 2 + 0.3 / 2.2), 1e-9);
  const Comparison best = all.at_best_rates().value();
  ASSERT_EQ(best.contenders.size(), 2);
  EXPECT_EQ(best.contenders[0].name() + "; " + best.contenders[1].name(), "base, lr=2; low, lr=1");
  EXPECT_NEAR(best.gap(best.contenders[1]).mean, 5, 1e-9);
  EXPECT_TRUE(mentions(all.notes().back(), {"low, lr=1", "edge"}));
}

// Quartet II's 30M model: a doubling gains 0.122, and a loss 0.0434 higher takes 1.28 times the tokens.
TEST(TokenCost, InterpolatesBetweenTheBaselinesLengthsAndNeverBeyond) {
  Comparison comparison{{{"base", runs_with({3.44, 3.46, 3.45})},
                         {"worse", runs_with({3.4804, 3.5064, 3.4934})},
                         {"better", runs_with({3.39, 3.41, 3.40})},
                         {"far", runs_with({3.6, 3.6, 3.6})}}};
  comparison.contenders[0].shorter = runs_with({3.562, 3.582, 3.572});
  comparison.contenders[0].longer = runs_with({3.34, 3.36, 3.35});
  const auto [worse, interval] = comparison.token_multiplier(comparison.contenders[1]);
  EXPECT_NEAR(worse, 1.28, 1e-3);
  // The gaps' deviation is 0.003, and Student's t for three seeds is 4.3027.
  EXPECT_NEAR(std::log2(interval->high / worse), 4.3027 * 0.003 / std::sqrt(3) / 0.122, 1e-5);
  EXPECT_NEAR(comparison.token_multiplier(comparison.contenders[2]).mean, std::sqrt(0.5), 1e-9);
  EXPECT_TRUE(std::isnan(comparison.token_multiplier(comparison.contenders[3]).mean));
  EXPECT_TRUE(mentions(comparison.notes().back(), {"far has no cost in tokens"}));
}

}  // namespace
}  // namespace mantissa::test
