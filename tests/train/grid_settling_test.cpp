#include <cmath>

#include "autograd/ops.h"
#include "tests/support/layouts.h"
#include "tests/support/reference_formats.h"

namespace mantissa::test {
namespace {

// A layer with no gradient and no weight decay, so that only `GridPull` can move its weights.
struct Pulled {
  explicit Pulled(int64_t inputs, const Layout& layout = {}, const char* preset = "mxfp4-mxfp6-plus",
                  double power = 2)
      : layer(nullptr, "layer", inputs, 7, {.bias = false}) {
    Precision precision(preset);
    precision.pull = {.strength = 400, .start = 0.5, .power = power};
    precision.osci_reset = {};
    engine.emplace(world, layer,
                   EngineOptions{.precision = precision,
                                 .optimizer = {.lr = cosine(1e-3, 4, {0, 1e-3}), .weight_decay = 0},
                                 .layout = layout});
  }

  Doubles step(float input = 0) {
    const Tensor x = zeros({1, layer.weight.shape()[1]});
    set(x, 0, input);
    engine->step({x}, [&](const Batch& batch) { return mean(layer(batch.inputs)); });
    return weights_of(layer);
  }

  Matrix in_bf16(const Doubles& weights) const {
    return reference_cast({7, layer.weight.shape()[1], weights}, "bf16");
  }

  static Doubles moved(const Doubles& weights, Doubles grid, double share) {
    for (size_t i = 0; i < grid.size(); ++i) grid[i] = weights[i] + share * (grid[i] - weights[i]);
    return grid;
  }
  Doubles moved(const Doubles& weights, double share) const {
    return moved(weights, reference_cast(in_bf16(weights), "mxfp4", {"nearest"}).values, share);
  }

  World world;
  Linear layer;
  std::optional<Engine> engine;
};

TEST(GridPull, SetsInLateAndSparesASkippedStep) {
  Pulled run(45);
  const Doubles start = weights_of(run.layer);
  run.step();
  EXPECT_EQ(run.step(), start);
  const Doubles third = run.step();
  EXPECT_TRUE(close(third, run.moved(start, 0.1), 1e-6));
  EXPECT_EQ(run.step(INFINITY), third);
  EXPECT_TRUE(close(run.step(), run.moved(third, 0.4), 1e-6));
}

// The rounded values in a rotated space, rotated back by the transposed matrix.
Matrix rotated_grid(const Matrix& weights) {
  const std::string signs = "+++-+------+-+--";
  Matrix grid = reference_rotation(
      reference_cast(reference_rotation(weights, 32, signs), "mxfp4", {"nearest"}), 32, "+");
  for (int64_t i = 0; i < std::ssize(grid.values); ++i) {
    const int64_t column = i % grid.columns;
    if (column < grid.columns / 32 * 32 && signs[column % 16] == '-') grid.values[i] *= -1;
  }
  return grid;
}

void expect_pull_to_each_grid(const Layout& layout) {
  const std::map<std::string, std::function<Matrix(const Matrix&)>> grids{
      {"mxfp4-mxfp6-plus", [](const Matrix& w) { return reference_cast(w, "mxfp4", {"nearest"}); }},
      {"nvfp4", [](const Matrix& w) { return reference_cast(w, "nvfp4", {.height = 16}); }},
      {"quartet2", [](const Matrix& w) { return reference_cast(w, "nvfp4", {"four-over-six"}); }},
      {"fp8-current", [](const Matrix& w) { return reference_cast(w, "fp8"); }},
      {"mxfp4", rotated_grid}};
  for (const auto& [preset, grid_of] : grids) {
    Pulled run(45, layout, preset.c_str(), 1);
    const Doubles start = weights_of(run.layer);
    for (int step = 0; step < 2; ++step) run.step();
    EXPECT_TRUE(close(run.step(), Pulled::moved(start, grid_of(run.in_bf16(start)).values, 0.2), 1e-6))
        << preset;
  }
}

TEST(GridPull, UsesTheForwardGemmsGridWhateverItIs) { expect_pull_to_each_grid({}); }

TEST(RanksInLayouts, PullBlocksThatTwoRanksShare) { expect_pull_to_each_grid({.shard = Shard::full}); }

// MXFP4's grid has 2, 3 and 4 here. The second weight crosses 2.5 in every step, and the third moves as far
// but stays by 4. The fourth crosses 2.5 once, on its way from 2.2 to 2.9.
TEST(OsciReset, ResetsOnlyTheWeightsThatFlipToAndFro) {
  const World world;
  Linear layer(nullptr, "layer", 4, 1, {.bias = false});
  Precision precision("mxfp4-mxfp6");
  precision.osci_reset = {.threshold = 8, .start = 0.2, .period = 7, .window = 4};
  Engine engine(world, layer,
                {.precision = precision, .optimizer = {.lr = cosine(0, 10), .weight_decay = 0}});
  for (int step = 1; step <= 10; ++step) {
    const float wobble = step % 2 == 0 ? -0.03125F : 0.03125F;
    const std::vector<float> weights{6, 2.5F + wobble, 4 + wobble,
                                     2.125F + 0.078125F * static_cast<float>(2 * std::min(step, 7) - 4)};
    layer.weight.assign(copy_of(Tensor::from_floats({4}, weights)));
    engine.step({zeros({1, 4})}, [&](const Batch& batch) { return mean(layer(batch.inputs)); });
    Doubles expected(weights.begin(), weights.end());
    if (step == 7) expected[1] = 3;  // the window opens in step 3
    EXPECT_EQ(weights_of(layer), expected) << step;
  }
}

}  // namespace
}  // namespace mantissa::test
