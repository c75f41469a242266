#include <cmath>

#include "autograd/ops.h"
#include "optim/flat_array.h"
#include "tests/support/instruction_sets.h"
#include "tests/support/layouts.h"
#include "tests/support/reference_formats.h"

namespace mantissa::test {
namespace {

using Form = FlatArray::Form;

MANTISSA_KERNEL_SUITE(LeanArrays);

constexpr int64_t kCount = 320;

// Groups of very different sizes. The second is zero, and the third has one value far above the others.
Doubles varied(bool squared) {
  Doubles values = doubles(random_tensor({kCount}, 1));
  for (int i = 0; i < kCount; ++i) {
    const int group = i / 64;
    const double value = group == 1 ? 0 : values[i] * std::pow(10.0, -group) * (i == 140 ? 1e5 : 1);
    values[i] = static_cast<float>(squared ? value * value : value);
  }
  return values;
}

// Returns what the array holds of `values`, and checks that storing that again changes nothing.
Doubles held_by(const FlatArray& array, const Doubles& values) {
  array.store(tensor_of({std::ssize(values)}, {values.begin(), values.end()}));
  const Tensor once = array.values();
  array.store(once);
  EXPECT_TRUE(same_bits(array.values(), once));
  return doubles(once);
}

TEST_P(LeanArrays, WeightsAreTheirRoundingAndEightMoreBits) {
  for (const auto& [dtype, bits] : {std::pair(DType::bf16, 16), {DType::fp16, 19}}) {
    Doubles values = doubles(random_tensor({kCount}, 2));
    for (double& value : values) value = static_cast<float>(value + std::copysign(0.01, value));
    // Just below a power of two, and on a tie.
    std::ranges::copy(Doubles{0, 1 - 0x1p-9, 1 - 0x1p-24, -1 - 0x1p-8, 1 + 3 * 0x1p-11}, values.begin());
    const Tensor rounded = zeros({kCount}, dtype);
    const Doubles found = held_by(FlatArray::lean_weights(rounded), values);
    for (size_t i = 0; const double coarse : doubles(rounded)) {
      EXPECT_EQ(coarse, ReferenceElement::named(std::string(name_of(dtype))).round(values[i])) << i;
      EXPECT_NEAR(found[i], values[i], std::ldexp(std::abs(values[i]), 1 - bits)) << i;
      ++i;
    }
  }
}

TEST_P(LeanArrays, MomentsFollowTheirFormulas) {
  for (const Form form : {Form::moment, Form::square}) {
    const bool squared = form == Form::square;
    const Doubles values = varied(squared),
                  found = held_by(FlatArray::lean_moments(form, kCount, device()), values);
    for (int64_t i = 0; i < kCount; ++i) {
      const double amax =
          largest_magnitude({values.begin() + i / 64 * 64, values.begin() + i / 64 * 64 + 64});
      const double scale = squared ? std::sqrt(amax) : amax;
      const double x = amax == 0 ? 0 : (squared ? std::sqrt(values[i]) : values[i]) / scale;
      const double y = std::round(127 * 2 * x / (1 + std::abs(x))) / 127;
      const double root = scale * std::max(std::round(255 * x), x > 0 ? 1.0 : 0.0) / 255;
      EXPECT_NEAR(found[i], squared ? root * root : scale * y / (2 - std::abs(y)), 1e-6 * amax) << i;
      EXPECT_TRUE(!squared || (found[i] > 0) == (values[i] > 0)) << i;
    }
  }
}

TEST_P(LeanArrays, ASliceMayEndInsideAGroup) {
  const FlatArray array = FlatArray::lean_moments(Form::moment, 192, device());
  EXPECT_EQ(held_by(array.slice(64, 3), {2, -2, 0}), (Doubles{2, -2, 0}));
  Doubles expected(192);
  expected[64] = 2;
  expected[65] = -2;
  EXPECT_EQ(doubles(array.values()), expected);
}

TEST_P(LeanArrays, ASquareFollowsASlowDecay) {
  const FlatArray array = FlatArray::lean_moments(Form::square, 64, device());
  held_by(array, Doubles(64, 3));
  for (int step = 0; step < 50; ++step) array.store((array.values() * 0.999F).value());
  EXPECT_TRUE(close(array.values(), Doubles(64, 3 * std::pow(0.999, 50)), 1e-5));
}

TEST(LeanState, TrainsCloseToFp32StateWithBothRules) {
  const int64_t steps = on_cuda() ? 3 : 30;
  for (const auto& [rule, preset] :
       {std::pair("adamw", "bf16"), {"muon", "fp16"}, {"adamw", "qat-int4"}, {"muon", "fp32"}}) {
    EngineOptions options{
        .precision = Precision(preset), .optimizer = {.rule = rule}, .loss_scale = {.initial = 256}};
    TinyTraining wide(kTinyLlama, options);
    options.optimizer.state = OptimizerState::lean;
    TinyTraining lean(kTinyLlama, options);
    const Trace expected = trace_of(wide, steps), found = trace_of(lean, steps);
    EXPECT_TRUE(close(found.losses, expected.losses, 1e-2)) << rule << " " << preset;
    EXPECT_NE(found.weights, expected.weights);
  }
}

TEST(LeanState, ASkippedStepLeavesNoTrace) {
  for (const char* rule : {"adamw", "muon"}) {
    const EngineOptions options{.optimizer = {.rule = rule, .state = OptimizerState::lean}};
    TinyTraining steady(kTinyGpt2, options), disturbed(kTinyGpt2, options);
    for (const unsigned seed : {1, 2}) {
      steady.engine.step(learnable_batch(2, seed), steady.loss);
      disturbed.engine.step(learnable_batch(2, seed), disturbed.loss);
      const auto poisoned = [&](const Batch& batch) {
        return poison_gradient(disturbed.loss(batch).mean(), NAN);
      };
      EXPECT_TRUE(disturbed.engine.step(learnable_batch(2, seed), poisoned).skipped());
    }
    EXPECT_EQ(weights_of(disturbed.model), weights_of(steady.model)) << rule;
  }
}

TEST(RanksInLayouts, NoStageChangesABitOfLeanState) {
  if (on_cuda() && World().size() > 2) GTEST_SKIP() << "NCCL's order of three terms depends on their place";
  for (const auto& [rule, preset] : {std::pair("adamw", "qat-int4"), {"muon", "mxfp4-mxfp6-plus"}}) {
    EngineOptions options{
        .precision = Precision(preset),
        .optimizer = {
            .lr = cosine(1e-3, 3, {0, 1e-3}), .clip = 0, .rule = rule, .state = OptimizerState::lean}};
    const auto trained = [&] {
      TinyTraining run(awkward_model(Architecture::gpt2, 1), options);
      return trace_of(run, 3).weights;
    };
    const Doubles expected = trained();
    options.layout.shard = Shard::full;
    EXPECT_TRUE(trained() == expected) << rule;
  }
}

}  // namespace
}  // namespace mantissa::test
