#include "tests/support/layouts.h"

#include <array>

namespace mantissa::test {

TransformerConfig awkward_model(Architecture arch, int ranks) {
  const bool llama = arch != Architecture::gpt2;
  TransformerConfig config{.arch = arch,
                           .layers = 2,
                           .heads = (llama ? 2 : 1) * int64_t{ranks},
                           .width = 24,
                           .context = 16,
                           .vocab = 53,
                           .mlp_width = 37,
                           .dropout = 0.1F};
  if (llama) {
    config.kv_heads = ranks;
    config.head_size = 8;
  }
  if (arch > Architecture::llama) config.sliding_window = 5;
  if (arch == Architecture::phi3) config.rotary_share = 0.5;
  return config;
}

std::vector<Layout> every_layout(int ranks) {
  std::vector<Layout> layouts;
  for (int parts = 1; parts <= ranks; ++parts) {
    if (ranks % parts != 0) continue;
    layouts.push_back({.tensor_parallel = parts});
    for (int group = 2; group <= ranks / parts; ++group) {
      if (ranks / parts % group != 0) continue;
      for (const Shard stage : {Shard::optimizer, Shard::gradients, Shard::full})
        layouts.push_back({stage, group, parts});
    }
  }
  return layouts;
}

Trace trace_of(TinyTraining& run, int64_t up_to_step) {
  constexpr std::array kSamples{7, 1, 4};
  Trace trace;
  while (run.engine.steps() < up_to_step) {
    const StepReport report = run.step(kSamples[run.engine.steps() % 3]);
    trace.losses.push_back(report.loss());
    trace.norms.push_back(report.skipped() ? -1 : report.grad_norm());
  }
  trace.losses.push_back(run.engine.evaluate(learnable_batch(1, 99), run.loss).loss);
  trace.weights = weights_of(run.model);
  return trace;
}

}  // namespace mantissa::test
