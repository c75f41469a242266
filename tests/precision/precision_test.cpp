#include <map>

#include <array>
#include <cmath>
#include "autograd/forward_context.h"
#include "autograd/ops.h"
#include "autograd/precision_plan.h"
#include "autograd/tape.h"
#include "kernels/threads.h"
#include "nn/layers.h"
#include "tests/support/reference_formats.h"

namespace mantissa::test {
namespace {

// What each preset promises, written out independently of the library's table of presets.
struct Promise {
  std::string storage, input, weight, gradient;
  std::string rule = "floor";
  int64_t width = 0, weight_height = 1;  // the block shape, if it differs from the format's own
  int forward_rotation = 1;
  bool noisy_backward = false, backward_from_rounded = false;
};

constexpr std::string_view kTransformerEngineSigns = "+++-+------+-+--";

Promise promise_of(std::string_view preset) {
  const std::string e4m3 = "mxfp8-e4m3";
  const std::map<std::string_view, Promise> promises{
      {"fp32", {"fp32", "fp32", "fp32", "fp32"}},
      {"tf32", {"fp32", "tf32", "tf32", "tf32"}},
      {"bf16", {"bf16", "bf16", "bf16", "bf16"}},
      {"bf16-fast", {"bf16", "bf16", "bf16", "bf16"}},
      {"fp16", {"fp16", "fp16", "fp16", "fp16"}},
      {"fp8-delayed", {"bf16", "fp8", "fp8", "fp8-e5m2"}},
      {"fp8-fast", {"bf16", "fp8", "fp8", "fp8-e5m2"}},
      {"fp8-current", {"bf16", "fp8", "fp8", "fp8-e5m2"}},
      {"fp8-rowwise", {"bf16", e4m3, e4m3, e4m3, "ceil", 1 << 20}},
      {"fp8-block", {"bf16", e4m3, e4m3, e4m3, "ceil", 128, 128}},
      {"mxfp8", {"bf16", e4m3, e4m3, e4m3, "ceil"}},
      {"mxint8", {"bf16", "mxint8", "mxint8", "mxint8"}},
      {"mxfp6", {"bf16", "mxfp6-e3m2", "mxfp6-e3m2", "mxfp6-e3m2"}},
      {"mxfp4-mxfp6", {"bf16", "mxfp6-e3m2", "mxfp4", "mxfp6-e3m2"}},
      {"mxfp4-mxfp6-plus", {"bf16", "mxfp6-e2m3", "mxfp4", "mxfp6-e2m3", "nearest"}},
      {"mxfp4-mxfp6-plus2", {"bf16", "mxfp6-e2m3", "mxfp4", "mxfp6-e2m3", "nearest", 0, 1, 1, false, true}},
      {"mxfp4", {"bf16", "mxfp4", "mxfp4", "mxfp4", "nearest", 32, 1, 32, true}},
      {"quartet2", {"bf16", "nvfp4", "nvfp4", "nvfp4", "four-over-six", 16, 1, 1, true}},
      {"nvfp4-plus", {"bf16", "nvfp4", "nvfp4", "nvfp4", "search", 16, 1, 1, true}},
      {"qat-int4", {"bf16", "bf16", "int4", "bf16"}},
      {"qat-int8", {"bf16", "bf16", "int8", "bf16"}},
      {"qat-w4a8", {"bf16", "int8-asymmetric", "int4", "bf16"}},
      {"qat-mxfp4", {"bf16", "bf16", "mxfp4", "bf16"}},
      {"qat-nvfp4", {"bf16", "bf16", "nvfp4", "bf16"}},
      {"nvfp4", {"bf16", "nvfp4", "nvfp4", "nvfp4", "floor", 16, 16, 1, true}}};
  return promises.at(preset);
}

// One linear layer with a `PrecisionPlan`, run as an engine would run it.
struct PlannedLayer {
  PlannedLayer(const Precision& precision, int64_t inputs, int64_t outputs)
      : layer(nullptr, "layer", inputs, outputs), plan(precision, layer.parameters(), device()) {
    layer.initialize(1, device());
  }

  // Runs forward and backward. Returns the output, the input's gradient and the weight's gradient.
  std::array<Tensor, 3> run(const Tensor& x, const Tensor& gradient,
                            ForwardContext context = {.precision = {.records_amax = true}}) {
    context.precision.plan = &plan;
    const ContextScope scope(context);
    const Autocast autocast(plan.precision().compute);
    plan.forget_weights();
    layer.weight.gradient().zero();
    Tape tape;
    const Var input = Var::leaf(x);
    const int64_t before = memory_use(device()).bytes;
    const Var out = layer(input);
    bytes_after_forward = memory_use(device()).bytes - before - out.value().bytes();
    tape.backward(out, gradient);
    return {out.value(), input.gradient(), layer.weight.gradient().clone()};
  }

  Linear layer;
  PrecisionPlan plan;
  int64_t bytes_after_forward = 0;
};

// Compares the layer's three GEMMs with the reference. `maxima` holds the amax values that scale the input
// and the gradient; 0 means the tensor's own amax.
void expect_three_gemms(PlannedLayer& planned, const Tensor& x, const Tensor& gradient,
                        std::array<double, 2> maxima = {}) {
  const Promise promise = promise_of(planned.plan.precision().name);
  const auto input = [&](const Matrix& m) {
    return reference_cast(m, promise.input, {promise.rule, maxima[0], 1, promise.width});
  };
  const auto weight = [&](const Matrix& m) {
    return reference_cast(m, promise.weight, {promise.rule, 0, promise.weight_height, promise.width});
  };
  const auto upstream = [&](const Matrix& m) {
    return reference_cast(m, promise.gradient, {promise.rule, maxima[1], 1, promise.width});
  };
  // QAT quantises the FP32 master weight directly, and its backward reuses the forward GEMM's operands.
  const bool qat = planned.plan.precision().name.starts_with("qat");
  const auto turned = [&](const auto& round, const Matrix& m) {
    return qat ? round(m).transposed() : round((promise.backward_from_rounded ? round(m) : m).transposed());
  };
  // A GPU decodes QAT's scaled integers to BF16, which needs a wider tolerance.
  const auto tolerance = [&](DType dtype) {
    return gemm_tolerance(qat && on_cuda() ? DType::bf16 : dtype, promise.input) * (qat && on_cuda() ? 2 : 1);
  };
  const Matrix w = reference_cast(Matrix::of(planned.layer.weight.value()), qat ? "fp32" : promise.storage);
  const auto [out, at_input, at_weight] = planned.run(x, gradient);
  EXPECT_EQ(name_of(out.dtype()), promise.storage);
  const auto rotated = [&](const Matrix& m) {
    return reference_rotation(m, promise.forward_rotation,
                              promise.forward_rotation > 1 ? kTransformerEngineSigns : "+");
  };
  EXPECT_TRUE(
      close(out, dot_rows(input(rotated(Matrix::of(x))), weight(rotated(w))).values, tolerance(out.dtype())));
  if (promise.noisy_backward) return;
  EXPECT_TRUE(close(at_input, dot_rows(upstream(Matrix::of(gradient)), turned(weight, w)).values,
                    tolerance(x.dtype())));
  EXPECT_TRUE(close(
      at_weight, dot_rows(upstream(Matrix::of(gradient).transposed()), turned(input, Matrix::of(x))).values,
      tolerance(DType::fp32)));
}

class Preset : public testing::TestWithParam<std::string_view> {};

INSTANTIATE_TEST_SUITE_P(Every, Preset, testing::ValuesIn(Precision::presets()),
                         [](const auto& info) { return as_test_name(info.param); });

TEST_P(Preset, RoundsTheOperandsOfAllThreeGemms) {
  const Precision precision(GetParam());
  const int64_t outputs = on_cuda() ? 168 : 896;  // the emulator is slow
  PlannedLayer planned(precision, 712, outputs);
  for (const int64_t rows : {1, 7, 33}) {
    SCOPED_TRACE(rows);
    // An FP32 input gets an FP32 gradient, which shows the input-gradient GEMM without its final rounding.
    const DType input_dtype = rows == 7 ? DType::fp32 : precision.compute;
    expect_three_gemms(planned, random_tensor({rows, 712}, 1, input_dtype),
                       random_tensor({rows, outputs}, 2, precision.compute));
  }
}

double distance(const Doubles& a, const Doubles& b) {
  double difference = 0;
  double length = 0;
  for (size_t i = 0; i < a.size(); ++i) {
    difference += (a[i] - b[i]) * (a[i] - b[i]);
    length += b[i] * b[i];
  }
  return std::sqrt(difference / length);
}

// The input and weight gradients under stochastic rounding: those of a single step, and their means over many
// steps.
struct Draws {
  static constexpr int kSteps = 64;

  Draws(PlannedLayer& planned, const Tensor& x, const Tensor& gradient) {
    for (int step = 0; step < kSteps; ++step) {
      const auto results = planned.run(x, gradient, {.random = {.step = step}});
      for (const int which : {0, 1}) {
        single[which] = doubles(results[1 + which]);
        mean[which].resize(single[which].size());
        for (size_t i = 0; i < mean[which].size(); ++i) mean[which][i] += single[which][i] / kSteps;
      }
    }
  }

  // Averaging shrinks unbiased noise by the square root of the number of steps. NVFP4's rounded scales clip a
  // little, and that bias remains.
  void expect_noise_around(int which, const Matrix& expected) const {
    const double error = distance(single[which], expected.values);
    EXPECT_GT(error, 0.1);
    EXPECT_NEAR(distance(mean[which], expected.values), error / 8, error / 25);
  }

  std::array<Doubles, 2> single, mean;
};

TEST(FourBitBackward, Mxfp4IsUnbiased) {
  PlannedLayer planned(Precision("mxfp4"), 24, 40);
  const Tensor x = random_tensor({37, 24}, 1);
  const Tensor gradient = random_tensor({37, 40}, 2, DType::bf16);
  const Draws draws(planned, x, gradient);
  draws.expect_noise_around(
      0, dot_rows(Matrix::of(gradient), Matrix::of(planned.layer.weight.value()).transposed()));
  draws.expect_noise_around(1, dot_rows(Matrix::of(gradient).transposed(), Matrix::of(x).transposed()));
}

TEST(FourBitBackward, Nvfp4HasNoiseOnlyInTheGradientAndRotatesOnlyTheLastGemm) {
  PlannedLayer planned(Precision("nvfp4"), 24, 40);
  const Tensor x = random_tensor({37, 24}, 1);
  const Tensor gradient = random_tensor({37, 40}, 2, DType::bf16);
  const Draws draws(planned, x, gradient);
  const Matrix w = reference_cast(Matrix::of(planned.layer.weight.value()), "bf16");
  const auto rotated = [](const Tensor& t) {
    return reference_rotation(Matrix::of(t).transposed(), 16, kTransformerEngineSigns);
  };
  draws.expect_noise_around(
      0, dot_rows(Matrix::of(gradient), reference_cast(w, "nvfp4", {.height = 16}).transposed()));
  draws.expect_noise_around(1, dot_rows(rotated(gradient), reference_cast(rotated(x), "nvfp4")));
}

TEST(Recipes, ARotationCancelsInEveryProduct) {
  Precision rotated("fp32");
  for (GemmSpec* gemm : rotated.recipe.gemms()) gemm->rotation = {16, true};
  const Tensor x = random_tensor({35, 50}, 1);
  const Tensor gradient = random_tensor({35, 20}, 2);
  const auto expected = PlannedLayer(Precision("fp32"), 50, 20).run(x, gradient);
  const auto found = PlannedLayer(rotated, 50, 20).run(x, gradient);
  for (size_t gemm = 0; gemm < found.size(); ++gemm) {
    EXPECT_TRUE(close(found[gemm], doubles(expected[gemm]), 1e-5));
    EXPECT_FALSE(same_bits(found[gemm], expected[gemm]));
  }
}

// Neither summed axis fills a group of 128, so only the padding lets the rotation reach the values.
TEST(Quartet2, BackwardIsUnbiasedAroundForwardsRoundedOperands) {
  const int draws = on_cuda() ? 4 : 400;
  PlannedLayer planned(Precision("quartet2"), 24, 40);
  const Tensor x = random_tensor({50, 24}, 1), gradient = random_tensor({50, 40}, 2, DType::bf16);
  const auto rounded = [](const Matrix& m) {
    return reference_cast(m, "nvfp4", {"four-over-six"}).transposed();
  };
  const std::array expected{
      dot_rows(Matrix::of(gradient),
               rounded(reference_cast(Matrix::of(planned.layer.weight.value()), "bf16")))
          .values,
      dot_rows(Matrix::of(gradient).transposed(), rounded(Matrix::of(x))).values};
  std::array means{Doubles(expected[0].size()), Doubles(expected[1].size())};
  for (int step = 0; step < draws; ++step) {
    const std::array results = planned.run(x, gradient, {.random = {.step = step}});
    for (const int part : {0, 1}) {
      for (size_t i = 0; const double value : doubles(results[part + 1])) means[part][i++] += value / draws;
    }
  }
  for (const int part : {0, 1})
    EXPECT_LT(distance(means[part], expected[part]), 0.16 / std::sqrt(draws)) << part;
}

TEST(DelayedScales, FollowTheirHistoryMarginAndRule) {
  using Rule = DelayedScaling::Rule;
  // The sizes fall, so the history's length decides which of them is the largest.
  for (const auto& [scaling, expected] : {std::pair(DelayedScaling{}, 8.0F),
                                          {{.history = 2}, 4.0F},
                                          {{.history = 2, .margin = 3}, 32.0F},
                                          {{.rule = Rule::most_recent}, 2.0F}}) {
    Precision precision("fp8-delayed");
    precision.delayed_scaling = scaling;
    PlannedLayer planned(precision, 1, 1);
    for (const float size : {8.0F, 4.0F, 2.0F}) {
      planned.run(tensor_of({1, 1}, {size}), zeros({1, 1}, DType::bf16));
      planned.plan.scales().commit(tensor_of({2}, {1, 1}));
    }
    EXPECT_EQ(planned.plan.scales().multiplier(0).item(), 448 / expected);
  }
}

TEST(DelayedScales, ComeFromEarlierStepsAndStayFrozenUntilTheCommit) {
  PlannedLayer planned(Precision("fp8-delayed"), 40, 24);
  const auto tensors = [](float size) {
    return std::pair{random_tensor({9, 40}, 1, DType::bf16, size),
                     random_tensor({9, 24}, 2, DType::bf16, size * 1e-6F)};
  };
  const auto maxima_of = [](const auto& pair) {
    return std::array{largest_magnitude(doubles(pair.first)), largest_magnitude(doubles(pair.second))};
  };
  const Tensor no_loss_scale = tensor_of({2}, {1, 1});
  const auto usual = tensors(1);
  const auto large = tensors(3);
  const auto small = tensors(0.3F);
  planned.run(usual.first, usual.second);
  planned.plan.scales().commit(no_loss_scale);
  expect_three_gemms(planned, large.first, large.second, maxima_of(usual));
  expect_three_gemms(planned, small.first, small.second, maxima_of(usual));
  for (int64_t step = 0; step < DelayedScaling().history; ++step) planned.plan.scales().commit(no_loss_scale);
  expect_three_gemms(planned, small.first, small.second, maxima_of(large));
  planned.plan.scales().commit(no_loss_scale);
  expect_three_gemms(planned, usual.first, usual.second, maxima_of(small));
}

TEST(Recipes, SaveTheInputPacked) {
  set_thread_count(1);  // a worker thread allocates its workspace at an unpredictable time
  const auto saved_bits_per_value = [](const char* preset) {
    PlannedLayer planned(Precision(preset), 64, 1);
    const Tensor x = random_tensor({4096, 64}, 1);
    for (int warm = 0; warm < 3; ++warm) planned.run(x, zeros({4096, 1}));
    return 8.0 * static_cast<double>(planned.bytes_after_forward) / static_cast<double>(x.elements());
  };
  EXPECT_NEAR(saved_bits_per_value("fp16"), 16, 0.1);
  EXPECT_NEAR(saved_bits_per_value("fp8-delayed"), 8, 0.1);
  EXPECT_NEAR(saved_bits_per_value("mxfp4-mxfp6"), 6.25, 0.1);
}

TEST(Recipes, StochasticRoundingIsUnbiasedAndIgnoresTheSplit) {
  Precision precision("fp32");
  precision.recipe.forward.left = {format_named("e2m1"), Rounding::stochastic};
  PlannedLayer planned(precision, 1000, 1);
  planned.layer.weight.assign(constant(1));
  const Tensor x = (Var(zeros({4, 1000})) + 2.25F).value();
  const Tensor whole = planned.run(x, zeros({4, 1}), {.random = {.step = 5, .samples = 4}})[0];
  EXPECT_TRUE(close(whole, Doubles(4, 2250), 0.025));
  EXPECT_TRUE(
      same_bits(planned.run(x.slice(3, 1), zeros({1, 1}), {.random = {.step = 5, .first_sample = 3}})[0],
                whole.slice(3, 1)));
  EXPECT_FALSE(same_bits(planned.run(x, zeros({4, 1}), {.random = {.step = 6, .samples = 4}})[0], whole));
}

TEST(Recipes, AnExcludedLayerTakesTheFallback) {
  Precision precision("mxfp4-mxfp6");
  precision.exclude = {"la*"};
  const Tensor x = random_tensor({3, 40}, 1, DType::bf16);
  const Tensor gradient = random_tensor({3, 8}, 2, DType::bf16);
  EXPECT_TRUE(same_bits(PlannedLayer(precision, 40, 8).run(x, gradient)[2],
                        PlannedLayer(Precision("bf16"), 40, 8).run(x, gradient)[2]));
  precision.exclude = {"lair"};
  EXPECT_TRUE(fails_with({"lair", "no linear layer"}, [&] { PlannedLayer(precision, 40, 8); }));
}

}  // namespace
}  // namespace mantissa::test
