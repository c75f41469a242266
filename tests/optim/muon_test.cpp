#include <cmath>

#include "autograd/ops.h"
#include "tests/support/layouts.h"
#include "tests/support/reference_formats.h"

namespace mantissa::test {
namespace {

// Jordan's Newton-Schulz iteration in doubles, with Moonlight's scale.
Doubles orthogonalized(Matrix x) {
  const bool is_tall = x.rows > x.columns;
  if (is_tall) x = x.transposed();
  double squares = 0;
  for (const double value : x.values) squares += value * value;
  for (double& value : x.values) value /= std::sqrt(squares) + 1e-7;
  for (int iteration = 0; iteration < 5; ++iteration) {
    const Matrix a = dot_rows(x, x);
    Matrix b = dot_rows(a, a);
    for (size_t i = 0; i < b.values.size(); ++i) b.values[i] = -4.7750 * a.values[i] + 2.0315 * b.values[i];
    const Doubles added = dot_rows(b, x.transposed()).values;
    for (size_t i = 0; i < added.size(); ++i) x.values[i] = 3.4445 * x.values[i] + added[i];
  }
  for (double& value : x.values) value *= 0.2 * std::sqrt(x.columns);
  return (is_tall ? x.transposed() : x).values;
}

// The layer has a tall section and a wide one. The loss makes the weight's gradient whatever the test
// chooses.
TEST(Muon, FollowsTheReferenceInEachSectionOfAFusedLayer) {
  constexpr int64_t kInputs = 20, kTall = 33, kWide = 9;
  constexpr double kRate = 0.01, kDecay = 0.5, kBeta = 0.95;
  for (const auto& [preset, tolerance] : {std::pair("fp32", 1e-4), {"bf16", 0.1}}) {
    const World world;
    Linear layer(nullptr, "layer", kInputs, kTall + kWide,
                 {.bias = false, .split = Split{.sections = {kTall, kWide}}});
    Engine engine(world, layer,
                  {.precision = Precision(preset),
                   .optimizer = {.lr = kRate, .weight_decay = kDecay, .clip = 0, .rule = "muon"}});
    Doubles momentum((kTall + kWide) * kInputs);
    for (unsigned step = 1; step <= 3; ++step) {
      const Tensor gradient = random_tensor(layer.weight.shape(), step);
      Doubles ahead = doubles(gradient), moves = weights_of(layer);
      engine.step({zeros({1, 1})}, [&](const Batch& /*batch*/) { return sum(Var(layer.weight) * gradient); });
      for (size_t i = 0; const double after : weights_of(layer)) {
        momentum[i] = kBeta * momentum[i] + (1 - kBeta) * ahead[i];
        ahead[i] = (1 - kBeta) * ahead[i] + kBeta * momentum[i];
        moves[i] = (moves[i] * (1 - kRate * kDecay) - after) / kRate;
        ++i;
      }
      const auto middle = ahead.begin() + kTall * kInputs;
      Doubles expected = orthogonalized({kTall, kInputs, {ahead.begin(), middle}});
      std::ranges::copy(orthogonalized({kWide, kInputs, {middle, ahead.end()}}),
                        std::back_inserter(expected));
      EXPECT_TRUE(close(moves, expected, tolerance)) << preset << ", step " << step;
    }
  }
}

TEST(Muon, LeavesAllButTheLinearLayersToAdamW) {
  TinyTraining adamw(kTinyLlama, {}), muon(kTinyLlama, {.optimizer = {.rule = "Muon"}});
  adamw.step();
  muon.step();
  for (size_t index = 0; const Parameter* parameter : muon.model.parameters()) {
    const bool is_layer = parameter->name().starts_with("blocks.") && parameter->shape().rank() == 2;
    EXPECT_NE(
        static_cast<bool>(same_bits(parameter->gathered(), adamw.model.parameters()[index++]->gathered())),
        is_layer)
        << parameter->name();
  }
  const World world;
  Embedding table(nullptr, "table", 4, 4);
  EXPECT_TRUE(
      fails_with({"muon", "linear layers"}, [&] { Engine(world, table, {.optimizer = {.rule = "muon"}}); }));
}

TEST(Muon, KeepsAPrunedModelsZerosAndSoDoesARotatedPull) {
  const World world;
  Linear layer(nullptr, "layer", 32, 8, {.bias = false});
  const Tensor weights = random_tensor({8, 32}, 1).to(Device::cpu);
  for (int64_t i = 0; i < weights.elements(); i += 3) weights.floats()[i] = 0;
  layer.weight.assign(copy_of(weights));
  Precision precision("mxfp4");
  precision.pull = {.strength = 100, .start = 0};
  Engine engine(world, layer,
                {.precision = precision,
                 .optimizer = {.lr = cosine(1e-3, 1, {0}), .rule = "muon"},
                 .keep_zeros = true});
  engine.step({random_tensor({5, 32}, 2), random_tensor({5, 8}, 3)},
              [&](const Batch& b) { return mse(layer(b.inputs), b.targets); });
  for (size_t i = 0; const double weight : weights_of(layer)) {
    EXPECT_EQ(weight == weights.floats()[i], i % 3 == 0) << i;
    ++i;
  }
}

TEST(RanksInLayouts, MuonTrainsAlikeInEach) {
  const int ranks = World().size();
  EngineOptions options{.precision = Precision("fp32"), .optimizer = {.epsilon = 1e-5, .rule = "muon"}};
  const auto trained = [&] {
    TinyTraining run(awkward_model(Architecture::llama, ranks), options);
    return trace_of(run, on_cuda() ? 1 : 4);
  };
  const Trace expected = trained();
  for (const Layout& layout : every_layout(ranks)) {
    if (on_cuda() && layout.shard != Shard::full && layout.tensor_parallel == 1) continue;
    options.layout = layout;
    const Trace found = trained();
    EXPECT_TRUE(close(found.losses, expected.losses, 1e-5)) << describe(layout, ranks);
    EXPECT_TRUE(close(found.weights, expected.weights, 1e-5)) << describe(layout, ranks);
  }
}

}  // namespace
}  // namespace mantissa::test
