// Pipelines, and sequence, context and expert parallelism. The reference is each rank on its own.
#include <cmath>
#include <map>
#include <random>

#include "autograd/ops.h"
#include "autograd/parameter_storage.h"
#include "core/check.h"
#include "models/lora.h"
#include "tests/support/layouts.h"
#include "train/trainer.h"

namespace mantissa::test {
namespace {

using Gradients = std::map<std::string, Doubles>;

// The last step's gradients. AdamW would hide a wrong factor in them from the loss and the weights.
Gradients gradients_of(Engine& engine) {
  Trainer& trainer = Trainer::of(engine);
  Gradients all;
  for (const Parameter* parameter : trainer.trained_parameters()) {
    all[parameter->name()] = doubles(trainer.shards().from_holders(*parameter, [&] {
      for (const FlatUnit& unit : trainer.shards().units) {
        const auto segment = std::ranges::find(unit.segments, parameter, &FlatUnit::Segment::parameter);
        if (segment != unit.segments.end())
          return ParameterStorage::of(*parameter)
              .joined(unit.gather(unit.part_of(unit.gradients, *segment), *segment));
      }
      fail("no unit holds {}", parameter->name());
    }));
  }
  return all;
}

struct Outcome {
  Doubles losses, norms, weights;
  Gradients gradients;
  std::vector<int64_t> loads;
};

void expect_alike(const Outcome& found, const Outcome& expected) {
  EXPECT_TRUE(close(found.losses, expected.losses, 1e-5));
  EXPECT_TRUE(close(found.norms, expected.norms, 1e-5));
  EXPECT_TRUE(close(found.weights, expected.weights, 1e-4));
  EXPECT_EQ(found.loads, expected.loads);
  // Each gradient is judged by its own size, unless it is under a hundredth of the largest. A gain's few
  // values may be that small because their terms cancel.
  double largest = 0;
  for (const auto& [name, gradient] : expected.gradients)
    largest = std::max(largest, std::ranges::max(gradient));
  for (auto [name, gradient] : expected.gradients) {
    Doubles own = found.gradients.at(name);
    for (Doubles* values : {&own, &gradient}) values->push_back(largest / 100);
    EXPECT_TRUE(close(own, gradient, 1e-5)) << name;
  }
}

// Each row holds two documents, and some targets are ignored.
Batch packed_batch(int64_t samples, int64_t length, unsigned seed) {
  const Shape shape{samples, length};
  Batch batch{random_ids(shape, 53, seed, Device::cpu), random_ids(shape, 53, seed + 1, Device::cpu)};
  const Tensor positions = batch.extras["positions"] = Tensor::empty(shape, DType::int32);
  const Tensor starts = batch.extras["starts"] = Tensor::empty(shape, DType::int32);
  for (int64_t token = 0; token < shape.elements(); ++token) {
    const int64_t place = token % length, second = (token / length + seed) % length;
    starts.ints()[token] = static_cast<int32_t>(place < second ? 0 : second);
    positions.ints()[token] = static_cast<int32_t>(place) - starts.ints()[token];
    if (token % 5 == 3) batch.targets.ints()[token] = kIgnoredTarget;
  }
  return batch;
}

// A bias that is added twice shows only if it is not zero. Gains stay near 1, or gradients would vanish into
// rounding.
void randomize_parameters(Transformer& model) {
  for (Parameter* parameter : model.parameters()) {
    const float mean =
        parameter->name().ends_with("norm.weight") && model.config().arch != Architecture::gemma3 ? 1 : 0;
    parameter->assign([mean](const Tensor& part, const Noise& noise) {
      normal(0.15F)(part, noise);
      for (float& value : part.floats()) value += mean;
    });
  }
}

struct Trial {
  Outcome on(const World& world, const Layout& layout) const {
    Transformer model(config),
        teacher({.arch = Architecture::llama, .layers = 1, .heads = 1, .width = 8, .vocab = 53});
    if (!adapted.empty()) add_lora(model, {.rank = 3, .layers = adapted});
    randomize_parameters(model);
    randomize_parameters(teacher);
    teacher.freeze();
    if (distils) teacher.initialize(1, device());
    EngineOptions own = options;
    own.layout = layout;
    Engine engine(world, model, own);
    const LossFunction loss = [&](const Batch& batch) {
      const Logits logits =
          is_packed ? model(batch.inputs, {batch.extras.at("positions"), batch.extras.at("starts")})
                    : model(batch.inputs);
      return distils ? kl_divergence(logits, teacher(batch.inputs), batch.targets)
                     : cross_entropy(logits, batch.targets);
    };
    Outcome outcome;
    for (const int64_t count : {samples, int64_t{1}}) {
      const StepReport report = engine.step(packed_batch(count, length, count), loss);
      outcome.losses.push_back(report.loss());
      outcome.norms.push_back(report.grad_norm());
      if (report.step() == 1) outcome.gradients = gradients_of(engine);
      for (const ExpertLoad& load : report.expert_loads())
        outcome.loads.insert(outcome.loads.end(), load.tokens.begin(), load.tokens.end());
    }
    // A single token leaves most ranks with none.
    outcome.losses.push_back(engine.evaluate(packed_batch(2, 1, 5), loss).loss);
    outcome.losses.push_back(engine.step(packed_batch(1, 1, 6), loss).loss());
    outcome.weights = weights_of(model);
    return outcome;
  }

  TransformerConfig config;
  EngineOptions options;
  int64_t samples, length;
  bool is_packed, distils;
  Words adapted;
};

class Choices {
 public:
  explicit Choices(unsigned seed) : random_(seed) {}

  int64_t from(int64_t first, int64_t last) {
    return first + static_cast<int64_t>(random_() % (last - first + 1));
  }
  bool one_in(int64_t times) { return from(1, times) == 1; }
  int64_t divisor_of(int64_t number) {
    for (;;) {
      if (const int64_t divisor = from(1, number); number % divisor == 0) return divisor;
    }
  }

  // One that uses at least one of the axes under test, with an expert-parallel size for a model that has
  // experts.
  Layout layout(int64_t ranks) {
    Layout layout{.shard = static_cast<Shard>(from(0, 3)), .recompute = one_in(3)};
    int64_t left = ranks;
    const std::array sizes{&layout.tensor_parallel, &layout.pipeline_parallel, &layout.context_parallel};
    for (int64_t turn = 0, first = from(0, 2); turn < 3; ++turn) {
      int64_t& size = *sizes[(first + turn) % 3];
      size = divisor_of(left);
      if (size > 3 && !one_in(3)) size = divisor_of(size);
      left /= size;
    }
    layout.sequence_parallel = !one_in(4);
    layout.virtual_stages = layout.pipeline_parallel > 4 ? 1 : from(1, 2);
    layout.expert_parallel = one_in(2) ? 1 : divisor_of(layout.gradient_ranks(ranks));
    layout.shard_group = one_in(2) ? 0 : divisor_of(layout.gradient_ranks(ranks));
    return layout.runs_in_lockstep() ? layout : this->layout(ranks);
  }

  Trial trial(const Layout& layout) {
    constexpr std::array kFamilies{Architecture::gpt2, Architecture::llama, Architecture::qwen3,
                                   Architecture::gemma3};
    TransformerConfig config = awkward_model(kFamilies.at(from(0, 3)), 1);
    config.layers = layout.stages() + from(0, 1);
    config.heads = layout.tensor_parallel * layout.context_parallel;
    config.width = config.arch == Architecture::gpt2 ? config.heads * (12 / config.heads + 1) : 13;
    config.mlp_width = 11;
    config.tied_head = one_in(2);
    if (config.arch != Architecture::gpt2) {
      config.kv_heads = layout.tensor_parallel * divisor_of(layout.context_parallel);
      config.heads *= from(1, 2);
      config.head_size = 4;
      config.padding_token = 40;
    }
    if (config.arch == Architecture::gemma3) config.logit_cap = 3;
    if (layout.expert_parallel > 1 || one_in(3)) {
      config.experts = {layout.expert_parallel * from(layout.expert_parallel > 2 ? 1 : 2, 3), 2, 9,
                        one_in(2)};
      for (int64_t layer = 0; layer < config.layers; ++layer)
        config.experts.layers.push_back(layer + 1 == config.layers || one_in(2));
    }
    Trial trial{config,
                {.precision = Precision("fp32"),
                 .optimizer = {.epsilon = 1e-3},
                 .micro_batch = from(0, 2),
                 .z_loss = 0.01,
                 .balance_loss = 0.5},
                from(1, 7),
                from(5, 13),
                one_in(2),
                one_in(5)};
    if (one_in(5)) trial.adapted = {one_in(2) ? "*" : fmt::format("blocks.{}.*mlp_out", config.layers - 1)};
    if (trial.adapted.empty() && one_in(4)) trial.options.optimizer.rule = "muon";
    return trial;
  }

 private:
  std::mt19937 random_;
};

World alone(const World& world) { return {world, world.size(), world.choose_device(device())}; }

// On 2, 3, 4, 6 and 8 ranks, that makes 115 layouts.
TEST(RanksInAllAxes, RandomLayoutsHaveOneRanksLossesAndGradients) {
  const World world, own = alone(world);
  Choices choices(world.size());
  for (int count = 0; count < (on_cuda() ? 1 : 5) * world.size() && !HasFailure(); ++count) {
    const Layout layout = choices.layout(world.size());
    const Trial trial = choices.trial(layout);
    SCOPED_TRACE(
        fmt::format("trial {}, {}: {}", count, name_of(trial.config.arch), describe(layout, world.size())));
    expect_alike(trial.on(world, layout), trial.on(own, {}));
  }
}

std::vector<Layout> each_axis(int64_t ranks) {
  return {{.shard = Shard::full, .pipeline_parallel = ranks == 4 ? 2 : ranks},
          {.tensor_parallel = ranks, .sequence_parallel = true},
          {.shard = Shard::gradients, .context_parallel = ranks},
          {.shard = Shard::full, .expert_parallel = ranks == 4 ? 2 : ranks}};
}

TransformerConfig mixture(int ranks) {
  TransformerConfig config = awkward_model(Architecture::llama, ranks);
  config.layers = ranks == 4 ? 2 : ranks;
  config.experts.count = ranks;
  return config;
}

TEST(RanksInAllAxes, EveryPresetStaysCloseToOneRank) {
  const World world, own = alone(world);
  const std::vector<Layout> layouts = each_axis(world.size());
  for (size_t turn = world.size(); const std::string_view preset : Precision::presets()) {
    if (on_cuda() && (world.size() > 2 || !preset.starts_with("fp8-"))) continue;
    const auto losses_on = [&](const World& ranks, const Layout& layout) {
      Transformer model(mixture(world.size()));
      Engine engine(ranks, model,
                    {.precision = Precision(preset), .loss_scale = {.initial = 256}, .layout = layout});
      Doubles figures;
      for (int step = 0; step < 2; ++step) {
        const StepReport report = engine.step(learnable_batch(3, step), [&](const Batch& b) {
          return cross_entropy(model(b.inputs), b.targets);
        });
        figures.insert(figures.end(), {report.loss(), report.grad_norm() / 10});
      }
      return figures;
    };
    const Layout& layout = layouts[turn++ % layouts.size()];
    EXPECT_TRUE(close(losses_on(world, layout), losses_on(own, {}), 5e-3))
        << preset << ", " << describe(layout, world.size());
  }
}

TEST(RanksInAllAxes, AllRanksSkipAndRescaleTogether) {
  const World world;
  for (const Layout& layout : each_axis(world.size())) {
    SCOPED_TRACE(describe(layout, world.size()));
    Precision precision("fp8-delayed");
    precision.loss_scaling = true;
    TinyTraining run(mixture(world.size()),
                     {.precision = precision, .loss_scale = {.initial = 256}, .layout = layout});
    run.step(4);
    const Doubles before = weights_of(run.model);
    const StepReport report = run.engine.step(learnable_batch(4, 1), [&](const Batch& batch) {
      Logits logits = run.model(batch.inputs);
      logits.hidden = poison_gradient(logits.hidden, world.rank() + 1 == world.size() ? INFINITY : 0);
      return cross_entropy(logits, batch.targets);
    });
    EXPECT_TRUE(report.skipped());
    EXPECT_EQ(weights_of(run.model), before);
    EXPECT_EQ(run.step(4).loss_scale(), 128);
    const Doubles scales = doubles(Trainer::of(run.engine).plan.scales().multipliers());
    EXPECT_EQ(std::ranges::count(scales, 1), 0) << "every rank has the scales of every layer";
    const std::vector<std::string> of_ranks = world.communicator().host_all_gather(
        {reinterpret_cast<const char*>(scales.data()), scales.size() * sizeof(double)});
    EXPECT_EQ(std::ranges::count(of_ranks, of_ranks[0]), world.size());
  }
}

// Its layers pass on two values of changing shapes and a constant, and three of them share a module.
struct Chain : Module, Pipelined {
  explicit Chain(size_t count) {
    for (size_t index = 0; index < count; ++index)
      layers.emplace_back(this, std::to_string(index), 3 + index, 4 + index);
  }

  std::vector<Layer> pipeline_layers() override {
    std::vector<Layer> all;
    all.reserve(layers.size());
    for (Linear& layer : layers) all.push_back({{&layer}, 1});
    for (const size_t index : {size_t{0}, all.size() / 2, all.size() - 1})
      all[index].modules.push_back(&shared);
    return all;
  }

  Var operator()(const Var& x) {
    const std::vector<Var> out =
        through_layers(layers.size(), {x, x, x}, [this](size_t index, const std::vector<Var>& in) {
          const bool shares = index == 0 || index == layers.size() / 2 || index + 1 == layers.size();
          return std::vector{dropout(tanh(layers[index](in[0])), 0.2F),
                             shares ? shared(in[1]) * in[2] : in[1], in[2]};
        });
    return (sum(out[0], 1) + sum(out[1], 1)) * unlisted;
  }

  std::deque<Linear> layers;
  Linear shared{this, "shared", 3, 3};
  Parameter unlisted{this, "unlisted", {}, constant(2)};
};

TEST(RanksInAllAxes, StageAModelOfYourOwn) {
  const World world, own = alone(world);
  const auto trained = [&](const World& ranks, const Layout& layout) {
    Chain model(size_t{3} * world.size());
    Engine engine(
        ranks, model,
        {.precision = Precision("fp32"), .optimizer = {.epsilon = 1e-3}, .micro_batch = 1, .layout = layout});
    Outcome outcome;
    for (const int64_t samples : {1, 5}) {
      outcome.losses.push_back(engine
                                   .step({random_tensor({samples, 3}, 1), random_tensor({samples}, 2)},
                                         [&](const Batch& b) { return mse(model(b.inputs), b.targets); })
                                   .loss());
    }
    outcome.gradients = gradients_of(engine);
    outcome.weights = weights_of(model);
    return outcome;
  };
  const Outcome expected = trained(own, {});
  for (const int64_t chunks : {1, 3})
    expect_alike(trained(world, {.pipeline_parallel = world.size(), .virtual_stages = chunks}), expected);
}

TEST(RanksInAllAxes, AModelMovesFromOneLayoutToAnother) {
  const World world;
  Transformer model(mixture(world.size()));
  model.initialize(1, device());
  model.token_embedding.weight.freeze();
  const Doubles expected = weights_of(model);
  for (const Layout& layout : each_axis(world.size())) {
    const Engine engine(world, model, {.precision = Precision("fp32"), .layout = layout});
    EXPECT_EQ(weights_of(model), expected) << describe(layout, world.size());
  }
}

TEST(RanksInAllAxes, NoRankHoldsAWholeTableOrOtherRanksLayers) {
  const World world;
  const auto held = [&](const Layout& layout, const std::string& part) {
    TinyTraining run(mixture(world.size()), {.layout = layout});
    double own = 0, all = 0;
    for (const Parameter* parameter : run.model.parameters()) {
      if (parameter->name().find(part) == std::string::npos) continue;
      all += static_cast<double>(parameter->shape().elements());
      if (ParameterStorage::of(*parameter).is_here())
        own += static_cast<double>(parameter->local_shape().elements());
    }
    return own / all * world.size();
  };
  EXPECT_NEAR(held({.tensor_parallel = world.size(), .sequence_parallel = true}, "embedding"), 1, 0.06);
  EXPECT_NEAR(held({.tensor_parallel = world.size(), .sequence_parallel = true}, "head"), 1, 0.06);
  EXPECT_EQ(held({.expert_parallel = world.size()}, "mlp_in"), 1);
  EXPECT_EQ(held({.pipeline_parallel = world.size() == 4 ? 2 : world.size()}, "blocks"),
            world.size() == 4 ? 2 : 1);
}

TEST(RanksInAllAxes, WhatCannotWorkIsRefusedByName) {
  const World world;
  struct Plain : Module {
    Linear layer{this, "layer", 4, 4, {.split = Split()}};
  } plain;
  const auto refuses = [&](const Layout& layout, const Words& words) {
    return fails_with(words, [&] { Engine(world, plain, {.layout = layout}); });
  };
  EXPECT_TRUE(refuses({.pipeline_parallel = world.size()}, {"`pipeline_parallel`", "Pipelined"}));
  EXPECT_TRUE(refuses({.context_parallel = world.size()}, {"`context_parallel`", "LanguageModel"}));
  EXPECT_TRUE(refuses({.tensor_parallel = world.size(), .sequence_parallel = true}, {"`sequence_parallel`"}));
  EXPECT_TRUE(refuses({.expert_parallel = world.size()}, {"`expert_parallel`", "no experts"}));

  TinyTraining run(mixture(world.size()), {.layout = {.context_parallel = world.size()}});
  EXPECT_TRUE(fails_with({"`context_parallel`", "cross_entropy"}, [&] {
    run.engine.evaluate(learnable_batch(1, 1),
                        [&](const Batch& batch) { return mean(run.model(batch.inputs)); });
  }));
}

}  // namespace
}  // namespace mantissa::test
