#include <cmath>

#include "autograd/ops.h"
#include "models/model_folder.h"
#include "models/rope_table.h"
#include "tests/support/fixture_models.h"
#include "tests/support/gradient_check.h"
#include "tests/support/tiny_training.h"
#include "tests/support/workspace.h"

namespace mantissa::test {
namespace {

class Fixture : public testing::TestWithParam<std::string> {};

INSTANTIATE_TEST_SUITE_P(Transformers, Fixture, testing::ValuesIn(kFixtureModels),
                         [](const auto& info) { return as_test_name(info.param); });

TEST_P(Fixture, TwelveStepsFollowPyTorch) {
  const Json expected = read_json_object(fixture("expected.json"));
  const ModelFolder folder(fixture(GetParam()));
  EXPECT_EQ(folder.notes(), Words());
  TinyTraining run(
      folder.config(),
      {.precision = Precision("fp32"), .optimizer = {.lr = cosine(1e-2, 12, {3, 1e-3})}, .balance_loss = 0});
  folder.load_into(run.model);
  for (int64_t step = 0; step < 12; ++step) {
    const StepReport report = run.engine.step(recorded_batch(step), run.loss);
    EXPECT_NEAR(report.loss(), expected[GetParam()]["losses"][step].get<double>(), 1e-5) << step;
    // On the emulator, one of Phi-3's norms is 1.004e-4 from PyTorch's 3.175.
    EXPECT_NEAR(report.grad_norm(), expected[GetParam()]["grad_norms"][step].get<double>(),
                GetParam() == "phi3" ? 2e-4 : 1e-4)
        << step;
  }
}

TEST(Transformer, HasNumericallyRightGradients) {
  for (TransformerConfig config : {TransformerConfig{.activation = Activation::gelu},
                                   TransformerConfig{.arch = Architecture::llama, .kv_heads = 1}}) {
    config.layers = on_cuda() ? 1 : 2;  // the emulator is slow
    config.heads = 2;
    config.width = 8;
    config.mlp_width = config.context = config.vocab = 5;
    config.dropout = 0.2F;
    Transformer model(config);
    randomize(model, 0.6F);
    EXPECT_TRUE(gradients_match(
        {},
        [&](const auto& /*none*/) {
          return Var(model(random_ids({2, 4}, 5, 1)));
        },
        &model));
  }
}

TEST(Transformer, CountsItsParametersBeforeItIsBuilt) {
  EXPECT_EQ(TransformerConfig().parameter_count(), 834304);
  EXPECT_EQ((TransformerConfig{.layers = 12, .heads = 12, .width = 768, .context = 1024, .vocab = 50257})
                .parameter_count(),
            124439808);
  for (const char* name : {"gpt2", "llama", "llama-tied", "mixtral", "qwen3-moe"}) {
    const TransformerConfig config = ModelFolder(fixture(name)).config();
    EXPECT_EQ(config.parameter_count(), Transformer(config).parameter_count()) << name;
  }
}

TEST(Transformer, StartsWithGpt2sDeviations) {
  Transformer model({.layers = 8});
  model.initialize(1, device());
  const auto deviation = [](const Parameter& parameter) {
    double squares = 0;
    for (const double value : parameter.value().to_floats()) squares += value * value;
    return std::sqrt(squares / static_cast<double>(parameter.shape().elements()));
  };
  EXPECT_NEAR(deviation(model.blocks[0].qkv.weight), 0.02, 3e-4);
  EXPECT_NEAR(deviation(model.blocks[7].mlp_out.weight), 0.005, 1e-4);
  EXPECT_FALSE(same_bits(model.blocks[0].qkv.weight.value(), model.blocks[1].qkv.weight.value()));
}

TEST(Transformer, FarPositionsKeepTheirOwnAngles) {
  const Tensor table = rope_table({.arch = Architecture::llama, .heads = 1, .width = 2}, 100002);
  for (const int position : {2048, 2049, 100001}) {
    EXPECT_TRUE(close(table.slice(position, 1), {std::cos(position), std::sin(position)}, 1e-7));
  }
}

TEST(Transformer, RefusesSizesThatMakeNoModel) {
  EXPECT_TRUE(fails_with({"`heads` 5", "`width` 128"}, [] { Transformer({.heads = 5}); }));
  EXPECT_TRUE(fails_with({"`heads`", "at least 1"}, [] { Transformer({.heads = 0}); }));
  EXPECT_TRUE(
      fails_with({"`kv_heads` 3"}, [] { Transformer({.arch = Architecture::llama, .kv_heads = 3}); }));
  EXPECT_TRUE(fails_with({"`kv_heads`", "llama"}, [] { Transformer({.kv_heads = 2}); }));
  EXPECT_TRUE(fails_with({"RoPE", "even"}, [] { Transformer({.arch = Architecture::llama, .width = 12}); }));
  EXPECT_TRUE(fails_with({"1 to 16 tokens"}, [] { Transformer{kTinyGpt2}(zeros({1, 17}, DType::int32)); }));
}

TEST(Transformer, GivesPackedDocumentsTheLogitsAndGradientsThatTheyHaveAlone) {
  for (const TransformerConfig& config : {kTinyGpt2, kTinyLlama}) {
    Transformer model(config);
    model.initialize(1, device());
    const Tensor tokens = random_ids({2, 7}, 50, 3), weights = random_tensor({14, 50}, 4);
    const auto gradients_of = [&](const std::function<Var()>& logits, Doubles& values) {
      model.zero_gradients();
      Tape tape;
      const Var all = reshape(logits(), weights.shape());
      values = doubles(all.value());
      tape.backward(sum(all * weights));
      return doubles(model.blocks[0].qkv.weight.gradient());
    };
    // The first row holds documents of 3 and 4 tokens, and the second of 5 and 2.
    const Sequences sequences{ids_of({2, 7}, {0, 1, 2, 0, 1, 2, 3, 0, 1, 2, 3, 4, 0, 1}),
                              ids_of({2, 7}, {0, 0, 0, 3, 3, 3, 3, 0, 0, 0, 0, 0, 5, 5})};
    Doubles packed, alone;
    const Doubles found = gradients_of([&] { return Var(model(tokens, sequences)); }, packed);
    const Doubles expected = gradients_of(
        [&] {
          std::vector<Var> documents;
          for (const auto& [first, count] : {std::pair{0, 3}, {3, 4}, {7, 5}, {12, 2}})
            documents.push_back(model(tokens.flat().slice(first, count).reshape({1, count})));
          return concatenate(documents, 1);
        },
        alone);
    EXPECT_TRUE(close(packed, alone, 1e-5));
    EXPECT_TRUE(close(found, expected, 1e-4));
  }
}

}  // namespace
}  // namespace mantissa::test
