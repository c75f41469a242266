#include "optim/optimizer.h"

#include <cmath>

#include "autograd/ops.h"
#include "optim/step_control.h"
#include "parallel/model_shards.h"
#include "tests/support/instruction_sets.h"
#include "tests/support/reference_formats.h"
#include "tests/support/tiny_training.h"

namespace mantissa::test {
namespace {

struct Weights : Module {
  Parameter matrix{this, "matrix", {3, 35}, normal(1)};
  Parameter vector{this, "vector", {7}, normal(1)};
};

ModelShards& with_gradients(ModelShards& shards) {
  shards.gradients.clear();
  return shards;
}

// An optimiser whose gradients the test supplies. `step` takes them unscaled and applies the loss scale
// itself.
struct Driven {
  explicit Driven(const OptimizerOptions& options, const LossScaleOptions& scale = {1, 1, 1})
      : lr(options.lr),
        control(device(), options.clip, scale),
        optimizer(with_gradients(*shards).units, options, DType::bf16) {}

  kernels::StepState step(const Tensor& at_matrix, const Tensor& at_vector) {
    const float scale = control.backward_seed(1).item();
    for (const auto& [parameter, gradient] :
         {std::pair{&weights.matrix, at_matrix}, {&weights.vector, at_vector}}) {
      parameter->gradient().copy_from((Var(gradient) * scale).value());
    }
    const Tensor squares = scalar(0);
    shards->add_gradient_squares(squares);
    control.decide({tensor_of({2}, {1, 1}), squares, zeros({1}, DType::int32)}, 1);
    control.begin_step({.lr = lr(++steps)});
    optimizer.update(control.state());
    return *control.state().to(Device::cpu).data<kernels::StepState>();
  }

  kernels::StepState step_with_entry(float entry) {
    const Tensor at_vector = zeros({7});
    set(at_vector, 6, entry);
    return step(zeros({3, 35}), at_vector);
  }

  Weights weights;
  std::shared_ptr<ModelShards> shards = ModelShards::of(weights, World(), {}, DType::bf16, 1, device());
  Schedule lr;
  StepControl control;
  Optimizer optimizer;
  int64_t steps = 0;
};

// Loshchilov and Hutter's algorithm 2, with PyTorch's order of decay and update.
struct PlainAdamW {
  Doubles weights;
  double decay;
  double lr = 0.01;
  Doubles means = Doubles(weights.size());
  Doubles squares = Doubles(weights.size());

  void step(int count, const Doubles& gradients, double factor) {
    for (size_t i = 0; i < weights.size(); ++i) {
      means[i] = 0.8 * means[i] + 0.2 * gradients[i] * factor;
      squares[i] = 0.95 * squares[i] + 0.05 * std::pow(gradients[i] * factor, 2);
      weights[i] *= 1 - lr * decay;
      weights[i] -= lr * means[i] / (1 - std::pow(0.8, count)) /
                    (std::sqrt(squares[i] / (1 - std::pow(0.95, count))) + 1e-3);
    }
  }
};

MANTISSA_KERNEL_SUITE(AdamW);

TEST_P(AdamW, UnscalesClipsAndDecaysOnlyMatrices) {
  Driven driven({.lr = 0.01, .beta1 = 0.8, .beta2 = 0.95, .epsilon = 1e-3, .weight_decay = 0.5, .clip = 2},
                {.growth_interval = 2});
  PlainAdamW matrix{doubles(driven.weights.matrix.value()), 0.5};
  PlainAdamW vector{doubles(driven.weights.vector.value()), 0};
  for (int step = 1; step <= 6; ++step) {
    const Tensor at_matrix = random_tensor({3, 35}, step, DType::fp32, step % 2 == 0 ? 1 : 0.01F);
    const Tensor at_vector = random_tensor({7}, step + 10, DType::fp32, 0.1F);
    const Matrix all_of_matrix{1, 105, doubles(at_matrix)};
    const double norm = std::sqrt(dot_rows(all_of_matrix, all_of_matrix).values[0] +
                                  dot_rows(Matrix::of(at_vector), Matrix::of(at_vector)).values[0]);
    EXPECT_NEAR(driven.step(at_matrix, at_vector).gradient_norm, norm, 1e-5);
    matrix.step(step, doubles(at_matrix), std::min(2 / norm, 1.0));
    vector.step(step, doubles(at_vector), std::min(2 / norm, 1.0));
  }
  const Parameter& trained = driven.weights.matrix;
  EXPECT_TRUE(close(trained.value(), matrix.weights, 1e-6));
  EXPECT_TRUE(close(driven.weights.vector.value(), vector.weights, 1e-6));
  EXPECT_EQ(doubles(trained.value_as(DType::bf16)),
            reference_cast(Matrix::of(trained.value()), "bf16").values);
}

TEST_P(AdamW, GivesEachGroupItsOwnRateAndDecay) {
  Driven driven({.lr = 0.01,
                 .beta1 = 0.8,
                 .beta2 = 0.95,
                 .epsilon = 1e-3,
                 .weight_decay = 0.5,
                 .clip = 0,
                 .groups = {{.patterns = {"vec*"}, .lr_scale = 3, .weight_decay = 2},
                            {.patterns = {"*"}, .lr_scale = 0.5}}});
  PlainAdamW matrix{doubles(driven.weights.matrix.value()), 0.5, 0.005};
  PlainAdamW vector{doubles(driven.weights.vector.value()), 2, 0.03};
  for (int step = 1; step <= 3; ++step) {
    const Tensor at_matrix = random_tensor({3, 35}, step);
    const Tensor at_vector = random_tensor({7}, step + 10);
    driven.step(at_matrix, at_vector);
    matrix.step(step, doubles(at_matrix), 1);
    vector.step(step, doubles(at_vector), 1);
  }
  EXPECT_TRUE(close(driven.weights.matrix.value(), matrix.weights, 1e-6));
  EXPECT_TRUE(close(driven.weights.vector.value(), vector.weights, 1e-6));
}

TEST(ParameterGroups, ThatCannotApplyAreRefusedBeforeTheFirstStep) {
  const auto refused = [](const Words& words, const ParameterGroup& group) {
    return fails_with(words, [&] { TinyTraining(kTinyGpt2, {.optimizer = {.groups = {group}}}); });
  };
  EXPECT_TRUE(refused({"'*.gain'", "no trained parameter"}, {{"*.bias", "*.gain"}}));
  EXPECT_TRUE(refused({"needs at least one pattern"}, {}));
  EXPECT_TRUE(refused({"lr_scale", "-1"}, {{"*"}, -1}));
  EXPECT_TRUE(refused({"'lion'", "adamw"}, {.patterns = {"*"}, .rule = "lion"}));
  EXPECT_TRUE(fails_with({"earlier groups", "*.bias"}, [] {
    TinyTraining(kTinyGpt2, {.optimizer = {.groups = {{{"*"}}, {{"*.bias"}}}}});
  }));
}

TEST(Optimizer, ASkippedStepLeavesNoTrace) {
  Driven steady({});
  Driven disturbed({});
  for (const float poison : {INFINITY, NAN}) {
    steady.step_with_entry(0.5F);
    disturbed.step_with_entry(0.5F);
    EXPECT_EQ(disturbed.step_with_entry(poison).skipped, 1);
  }
  steady.step_with_entry(-0.1F);
  EXPECT_EQ(disturbed.step_with_entry(-0.1F).skipped_steps, 2);
  EXPECT_EQ(weights_of(disturbed.weights), weights_of(steady.weights));
}

TEST(LossScaler, HalvesOnOverflowAndDoublesAfterCleanSteps) {
  Driven driven({}, {.initial = 16, .growth_interval = 3});
  Doubles used;
  for (const float entry : {1.0F, 1.0F, INFINITY, 1.0F, 1.0F, 1.0F, 1.0F})
    used.push_back(driven.step_with_entry(entry).used_loss_scale);
  EXPECT_EQ(used, (Doubles{16, 16, 16, 8, 8, 8, 16}));
}

TEST(LossScaler, HasAFloorAndACap) {
  Driven driven({}, {.growth_interval = 1});
  for (int step = 0; step < 300; ++step) driven.step_with_entry(0);
  EXPECT_EQ(driven.step_with_entry(0).loss_scale, 0x1p24F);
  for (int step = 0; step < 300; ++step) driven.step_with_entry(NAN);
  EXPECT_EQ(driven.step_with_entry(NAN).loss_scale, 1);
}

TEST(Schedule, WarmsUpInALineAndEndsAtTheMinimum) {
  const Schedule schedule = cosine(1, 110, {.warmup = 10, .min_lr = 0.2});
  EXPECT_TRUE(close(Doubles{schedule(1), schedule(10), schedule(60), schedule(110), schedule(500)},
                    {0.1, 1, 0.6, 0.2, 0.2}, 1e-15));
  EXPECT_EQ(cosine(1, 5, {.warmup = 10})(5), 0.5);
  EXPECT_EQ(cosine(1e-5, 10, {.warmup = 0})(10), 1e-5);
}

TEST(Schedule, EachShapeFollowsItsFormula) {
  for (const auto& [name, rates] : std::map<std::string, Doubles>{{"linear", {0.5, 1, 0.6, 0.36, 0.32, 0.2}},
                                                                  {"WSD", {0.5, 1, 1, 1, 0.6, 0.2}},
                                                                  {"constant", {0.5, 1, 1, 1, 1, 1}}}) {
    const Schedule schedule =
        schedule_named(name, 1, 110, {.warmup = 10, .min_lr = 0.2, .cooldown = 20.0 / 110});
    EXPECT_TRUE(
        close(Doubles{schedule(5), schedule(10), schedule(60), schedule(90), schedule(95), schedule(110)},
              rates, 1e-15))
        << name;
    EXPECT_EQ(schedule.steps(), 110);
  }
  EXPECT_TRUE(fails_with({"`schedule`", "wsd"}, [] { schedule_named("step", 1, 10); }));
}

}  // namespace
}  // namespace mantissa::test
