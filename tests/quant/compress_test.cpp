#include <cmath>

#include "autograd/ops.h"
#include "quant/compress.h"
#include "quant/pruning.h"
#include "tests/support/fixture_models.h"
#include "tests/support/gradient_check.h"
#include "tests/support/reference_formats.h"
#include "tests/support/tiny_training.h"

namespace mantissa::test {
namespace {

LayerFormat format_of(const char* weights, const char* inputs = nullptr) {
  return {format_named(weights), inputs != nullptr ? std::optional(format_named(inputs)) : std::nullopt};
}

constexpr QuantSpec kStaticInt8{.element = integer(8, -128), .tensor_scale = TensorScale::delayed};

// Returns a model in which a few channels are far larger than the others, as in trained models.
std::unique_ptr<Transformer> with_outliers(TransformerConfig config) {
  config.layers = 1;
  config.mlp_width = 40;
  auto model = std::make_unique<Transformer>(config);
  randomize(*model, 0.1F);
  std::vector<float> gains(32, 0.5F);
  gains[3] = gains[20] = 8;
  for (Norm* norm : {&model->blocks[0].attention_norm, &model->blocks[0].mlp_norm})
    norm->weight.assign(copy_of(Tensor::from_floats({32}, gains)));
  return model;
}

Doubles logits_of(Transformer& model) {
  return doubles(Var(model(learnable_batch(4, 50).inputs.to(device()))).value());
}

class Compression : public Workspace {
 protected:
  // Compresses a model and returns its logits' error on unseen tokens. The saved folder must give the same
  // logits.
  double error_of(const TransformerConfig& config, const LayerFormat& format, CompressOptions options) {
    model_ = with_outliers(config);
    const Doubles exact = logits_of(*model_);
    options.formats = uniform_formats(*model_, format);
    if (options.calibration.count == 0)
      options.calibration = {2, [](int64_t index) { return learnable_batch(6, index); }};
    options.device = device();
    reports_ = compress(*model_, options);
    const Doubles found = logits_of(*model_);
    save_model(*model_, at("saved"));
    EXPECT_TRUE(close(logits_of(*load_model(at("saved"))), found, 1e-6));
    double squares = 0, total = 0;
    for (size_t i = 0; i < exact.size(); ++i) {
      squares += std::pow(found[i] - exact[i], 2);
      total += std::pow(exact[i], 2);
    }
    return std::sqrt(squares / total);
  }

  std::unique_ptr<Transformer> model_;
  std::vector<LayerReport> reports_;
};

TEST_F(Compression, RoundingStoresTheReferencesValuesInEveryScaledFormat) {
  const Matrix exact = Matrix::of(with_outliers(kTinyLlama)->blocks[0].mlp_out.weight.value());
  for (const auto& [name, spec] : known_formats()) {
    if (spec.block_scale == BlockScale::none && spec.tensor_scale == TensorScale::none) continue;
    SCOPED_TRACE(name);
    error_of(kTinyLlama, {spec}, {});
    const auto loaded = load_model(at("saved"));
    EXPECT_TRUE(loaded->blocks[0].mlp_out.weight.is_packed());
    EXPECT_TRUE(close(loaded->blocks[0].mlp_out.weight.value(),
                      reference_cast(exact, std::string(name)).values, 2e-7));
  }
}

TEST_F(Compression, GptqAndAwqBeatRoundingOnEveryKindOfGrid) {
  LayerFormat asymmetric{format_named("int4").with_group_size(16)};
  asymmetric.weights.zero_point = ZeroPoint::whole;
  for (const LayerFormat& format :
       {format_of("int4"), asymmetric, format_of("mxfp4"), format_of("nvfp4"), format_of("mxfp6-e2m3")}) {
    SCOPED_TRACE(describe(format.weights));
    const TransformerConfig& config = format == asymmetric ? kTinyGpt2 : kTinyLlama;
    const double rounded = error_of(config, format, {});
    EXPECT_LT(error_of(config, format, {.method = CompressMethod::gptq}), 0.9 * rounded);
    EXPECT_EQ(reports_[0].fallbacks, Words());
    if (format.weights.block_scale == BlockScale::fp32) {
      EXPECT_LT(error_of(config, format, {.method = CompressMethod::awq}), 0.9 * rounded);
    }
    if (on_cuda() && format == asymmetric) break;  // the emulator is slow
  }
}

TEST_F(Compression, YaqaBeatsGptq) {
  const Batches enough{4, [](int64_t index) { return learnable_batch(12, index); }};
  for (const TransformerConfig& config : {kTinyLlama, kTinyGpt2}) {
    const double by_gptq =
        error_of(config, format_of("int4"), {.method = CompressMethod::gptq, .calibration = enough});
    EXPECT_LT(error_of(config, format_of("int4"), {.method = CompressMethod::yaqa, .calibration = enough}),
              0.9 * by_gptq);
    EXPECT_EQ(reports_[0].fallbacks, Words());
    if (on_cuda()) break;  // the emulator is slow
  }
}

TEST_F(Compression, SmoothingRescuesOneScaleForAllActivations) {
  for (const TransformerConfig& config : {kTinyGpt2, kTinyLlama}) {
    const LayerFormat w8a8{format_named("int8"), kStaticInt8};
    const double plain = error_of(config, w8a8, {});
    EXPECT_GT(plain, 1.2 * error_of(config, {w8a8.weights}, {}));
    EXPECT_LT(error_of(config, w8a8, {.method = CompressMethod::smoothquant}), 0.8 * plain);
  }
}

TEST_F(Compression, FixedSmoothingDividesTheNormAsThePaperSays) {
  const auto model = with_outliers(kTinyLlama);
  Block& block = model->blocks[0];
  Batch batch = learnable_batch(6, 1);
  const Matrix x = Matrix::of(block.attention_norm(model->token_embedding(batch.inputs.to(device()))).value())
                       .transposed();
  const Matrix w = Matrix::of(block.qkv.weight.value()).transposed();
  const auto amax = [](const Matrix& m) {
    return largest_magnitude({m.values.begin(), m.values.begin() + m.columns});
  };
  compress(*model, {.formats = {{"blocks.0.qkv", format_of("int8", "int8")}},
                    .method = CompressMethod::smoothquant,
                    .calibration = {1, [&](int64_t /*index*/) { return batch; }},
                    .smoothing = 0.75,
                    .device = device()});
  EXPECT_NEAR(doubles(block.attention_norm.weight.value())[0],
              0.5 / std::pow(amax(x), 0.75) * std::pow(amax(w), 0.25), 1e-5);
}

TEST_F(Compression, SmoothingDoesNotAmplifyAChannelThatCalibrationSawAtRest) {
  const auto model = with_outliers(kTinyLlama);
  Parameter& gains = model->blocks[0].attention_norm.weight;
  std::vector<float> before(kTinyLlama.width, 1);
  before[5] = 1e-3F;
  gains.assign(copy_of(Tensor::from_floats({kTinyLlama.width}, before)));
  compress(*model, {.formats = {{"blocks.0.qkv", format_of("int8", "int8")}},
                    .method = CompressMethod::smoothquant,
                    .calibration = {1, [](int64_t /*index*/) { return learnable_batch(6, 1); }},
                    .smoothing = 1,
                    .device = device()});
  const Doubles after = doubles(gains.value());
  EXPECT_LT(after[5], 2e-3 * largest_magnitude(after));
}

TEST_F(Compression, AtomKeepsItsOutliersInEightBits) {
  const LayerFormat w4a4 = format_of("int4", "int4");
  const double rounded = error_of(kTinyLlama, w4a4, {});
  EXPECT_LT(error_of(kTinyLlama, w4a4, {.method = CompressMethod::atom, .outliers = 4}), 0.6 * rounded);
}

TEST_F(Compression, CalibratedPruningBeatsMagnitudeAndSurvivesGptq) {
  const double by_magnitude = error_of(kTinyLlama, format_of("fp32"), {.pruning = Pruning::magnitude});
  for (const Pruning pruning : {Pruning::wanda, Pruning::sparsegpt})
    EXPECT_LT(error_of(kTinyLlama, format_of("fp32"), {.pruning = pruning}), 0.9 * by_magnitude);
  error_of(kTinyLlama, format_of("int4"), {.method = CompressMethod::gptq, .pruning = Pruning::wanda});
  for (const Linear* layer : model_->blocks[0].linears()) EXPECT_TRUE(is_pruned(layer->weight.value()));
}

TEST_F(Compression, AMaskHoldsThroughTraining) {
  error_of(kTinyGpt2, format_of("fp32"), {.pruning = Pruning::magnitude});
  const ModelFolder pruned(at("saved"));
  for (const bool keeps : {true, false}) {
    TinyTraining run(pruned.config(), {.precision = Precision("qat-int4"), .keep_zeros = keeps});
    pruned.load_into(run.model);
    run.step(2);
    const Tensor weights = run.model.blocks[0].qkv.weight.value();
    EXPECT_EQ(is_pruned(weights), keeps);
    EXPECT_FALSE(same_bits(weights, model_->blocks[0].qkv.weight.value()));
  }
}

TEST_F(Compression, PoorCalibrationGivesFiniteWeightsAndSaysSo) {
  const Batches constant{1, [](int64_t /*index*/) { return Batch{Tensor::zeros({4, 16}, DType::int32)}; }};
  const Batches eight{1, [](int64_t /*index*/) {
                        return Batch{Tensor::from_ints({1, 8}, {1, 2, 3, 4, 5, 6, 7, 8})};
                      }};
  for (const CompressMethod method : {CompressMethod::gptq, CompressMethod::awq, CompressMethod::smoothquant,
                                      CompressMethod::atom, CompressMethod::yaqa}) {
    for (const auto& [calibration, words] : {std::pair(constant, "1 distinct token"), {eight, "8 tokens"}}) {
      EXPECT_LT(
          error_of(kTinyLlama, format_of("int4", "int4"), {.method = method, .calibration = calibration}), 1);
      EXPECT_TRUE(mentions(reports_[0].fallbacks.at(0), {words}));
    }
  }
}

TEST_F(Compression, ADeadChannelOrLayerDoesNoHarm) {
  const auto model = with_outliers(kTinyLlama);
  std::vector<float> gains(32, 1);
  gains[5] = 0;
  model->blocks[0].attention_norm.weight.assign(copy_of(Tensor::from_floats({32}, gains)));
  model->blocks[0].mlp_norm.weight.assign(constant(0));
  const Doubles exact = logits_of(*model);
  const auto reports =
      compress(*model, {.formats = uniform_formats(*model, {format_named("int8"), kStaticInt8}),
                        .method = CompressMethod::smoothquant,
                        .calibration = {1, [](int64_t /*index*/) { return learnable_batch(8, 1); }},
                        .device = device()});
  EXPECT_TRUE(close(logits_of(*model), exact, 0.05));
  EXPECT_TRUE(mentions(reports[2].fallbacks.at(0), {"all zero"}));
  EXPECT_TRUE(fails_with({"quantised already"},
                         [&] { compress(*model, {.formats = uniform_formats(*model, format_of("int4"))}); }));
}

}  // namespace
}  // namespace mantissa::test
