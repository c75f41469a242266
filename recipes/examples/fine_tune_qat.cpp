// Fine-tunes a published model for 4-bit weights, packs it, and lets it write.
//   build/examples/fine_tune_qat gpt2 input.txt gpt2-int4 100

#include <mantissa/mantissa.h>

#include <cstdio>

using namespace mantissa;

int main(int argc, char** argv) try {
  if (argc < 4) throw Error("usage: fine_tune_qat MODEL TEXT NEW_FOLDER [STEPS]");
  if (std::filesystem::exists(argv[3])) throw Error(std::string(argv[3]) + " exists already");
  const int64_t steps = argc > 4 ? std::stoll(argv[4]) : 100;

  const World world;
  const ModelFolder folder(argv[1]);
  const Tokenizer tokenizer = folder.tokenizer();
  const Corpus corpus({argv[2]}, {folder.config().vocab, tokenizer});
  const WindowOptions windows{.batch = 4, .context = std::min<int64_t>(folder.config().context, 256)};
  const TrainingWindows data(corpus.training_part(), windows);

  Precision precision("qat-int4");
  precision.set_group_size(32);
  Transformer model(folder.config());
  folder.load_into(model);
  Engine engine(world, model,
                {.precision = precision, .optimizer = {.lr = cosine(1e-4, steps, {.warmup = steps / 10})}});
  const auto loss = [&](const Batch& batch) { return cross_entropy(model(batch.inputs), batch.targets); };
  for (int64_t step = 0; step < steps; ++step) engine.step(data.at(step), loss);
  const Evaluation validation =
      engine.evaluate(consecutive_windows(corpus.validation_part(), windows, 8192), loss);
  if (!world.is_first()) return 0;

  CompressOptions packing;
  packing.formats = qat_formats(model, precision);
  packing.device = engine.device();
  compress(model, packing);
  save_model(model, argv[3], {.extras = folder.extras()});
  const std::string text = tokenizer.decode(generate(model, tokenizer.encode("The"), {.tokens = 40}));
  std::printf("validation loss %.4f\nThe%s\n", validation.loss, text.c_str());
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
