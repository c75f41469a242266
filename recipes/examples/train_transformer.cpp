// Trains a small language model in any precision, on any number of ranks.
//   mpirun -n 2 build/examples/train_transformer input.txt mxfp8 500 my-model

#include <mantissa/mantissa.h>

#include <cstdio>

using namespace mantissa;

int main(int argc, char** argv) try {
  if (argc < 2) throw Error("usage: train_transformer TEXT [PRECISION [STEPS [OUT]]]");
  const Precision precision(argc > 2 ? argv[2] : "bf16");
  const int64_t steps = argc > 3 ? std::stoll(argv[3]) : 500;

  const World world;
  const Corpus corpus({argv[1]});
  const WindowOptions windows{.batch = 12, .context = 64};
  const TrainingWindows data(corpus.training_part(), windows);
  const Batches held_out = consecutive_windows(corpus.validation_part(), windows, 32768);

  Transformer model({.arch = Architecture::llama, .layers = 2, .heads = 4, .kv_heads = 2, .width = 128});
  Engine engine(world, model,
                {.precision = precision, .optimizer = {.lr = cosine(2e-3, steps, {.warmup = steps / 10})}});
  const auto loss = [&](const Batch& batch) { return cross_entropy(model(batch.inputs), batch.targets); };

  for (int64_t step = 0; step < steps; ++step) {
    const StepReport report = engine.step(data.at(step), loss);
    if (world.is_first() && step % 50 == 0)
      std::printf("step %ld: loss %.4f\n", report.step(), report.loss());
  }
  const Evaluation validation = engine.evaluate(held_out, loss);
  if (world.is_first()) std::printf("validation loss %.4f\n", validation.loss);
  if (argc > 4) save_model(world, model, argv[4]);
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
