// The reference models, whose training step is timed on a GPU and traced in the emulator's dry run.
#pragma once

#include <algorithm>
#include <random>

#include "core/host_device.h"
#include "core/named_table.h"
#include "data/batch.h"
#include "models/transformer_config.h"

namespace mantissa {

struct ReferenceModel {
  // The number of samples in a step, rounded up to a multiple of `pass_samples`.
  int64_t samples(int64_t pass_samples) const {
    return round_up(std::max<int64_t>(step_tokens / config.context, 1), pass_samples);
  }

  Batch random_batch(int64_t count) const {
    std::mt19937 generator(1);  // NOLINT(cert-msc51-cpp): every rank needs the same batch
    const auto random_ids = [&] {
      Tensor ids = Tensor::empty({count, config.context}, DType::int32);
      for (int32_t& id : ids.ints()) id = static_cast<int32_t>(generator() % config.vocab);
      return ids;
    };
    return {random_ids(), random_ids()};
  }

  std::string_view name;
  TransformerConfig config;
  int64_t step_tokens;  // over all ranks
  int timed_steps;
};

inline const ReferenceModel& reference_model(std::string_view name) {
  constexpr int64_t kPublishedStep = 524288;  // the tokens per step of llm.c and llmq
  static const auto kModels = std::to_array<ReferenceModel>({
      {"tiny", {.layers = 1, .heads = 2, .width = 32, .context = 16, .vocab = 259}, 16, 20},
      {"gpt2-124m",
       {.layers = 12, .heads = 12, .width = 768, .context = 1024, .vocab = 50257},
       kPublishedStep,
       3},
      {"llama-1.5b",  // Qwen2.5's sizes
       {.arch = Architecture::llama,
        .layers = 28,
        .heads = 12,
        .kv_heads = 2,
        .width = 1536,
        .context = 1024,
        .vocab = 151936,
        .mlp_width = 8960,
        .tied_head = true},
       kPublishedStep,
       1},
  });
  return row_named(kModels, name, "model");
}

}  // namespace mantissa
