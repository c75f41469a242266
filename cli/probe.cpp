#include "analysis/probe.h"

#include <fmt/ranges.h>

#include <algorithm>

#include "analysis/estimates/memory.h"
#include "analysis/recipe_words.h"
#include "cli/host.h"
#include "cli/probe_results.h"
#include "cli/status.h"
#include "cli/train_config.h"
#include "core/check.h"
#include "core/communicator.h"
#include "core/device_runtime.h"
#include "core/text.h"
#include "data/samples.h"
#include "kernels/threads.h"
#include "models/model_folder.h"
#include "parallel/together.h"
#include "workflows/data_settings.h"
#include "workflows/idle_settings.h"
#include "workflows/precision_choice.h"

namespace mantissa::cli {
namespace {

using analysis::Probe;

constexpr int64_t kTokensPerBatch = 768;

struct Arguments {
  std::string model, config_file;
  TrainConfig flags;
  std::optional<int64_t> batches, batch, context;
  bool json = false;
};

void probe(const Arguments& arguments, const World& world) {
  const TrainConfig config = ConfigFile(arguments.config_file, arguments.flags).config();

  std::vector<Precision> precisions = precisions_listed(config);
  std::ranges::transform(precisions, precisions.begin(), &Precision::at_end);
  const Device device = choose_hardware(world, config);
  Status status(world);
  const ModelFolder folder = status.open_model(arguments.model);
  require(!folder.is_quantized(),
          "{} is quantised, so it has no gradient to probe; name the model before quantising",
          arguments.model);
  const int64_t context = arguments.context.value_or(folder.config().context);
  require_context_fits(context, folder.config());
  const int64_t count = arguments.batches.value_or(4);
  const int64_t batch = arguments.batch.value_or(std::max<int64_t>(kTokensPerBatch / context, 1));
  require(count >= 1 && batch >= 1, "--batches and --batch must be at least 1, not {} and {}", count, batch);
  // Training's estimate serves here, because the probe's two gradients and rounded weights take about as much
  // memory as a gradient and two AdamW moments.
  require_memory(
      device,
      estimates::training_memory({folder.config(), Precision("fp32"), context, batch}, device, thread_count())
          .total(),
      world.communicator().ranks_on_node(), "probing " + arguments.model,
      "try a shorter --context or a smaller --batch");
  DataOpener opener(config, folder.config().vocab, &folder, world, status.feedback());
  const Dataset data = opener.data();
  opener.note_idle_settings();
  const TrainingSamples samples(data, {batch, context});
  if (world.size() > 1) {
    require_same_on_all_ranks(world, sampling_settings(data));
    RunSettings shared{{"--model", fingerprint_of_weights(arguments.model)},
                       {"--data", data.checksum()},
                       {"--context", std::to_string(context)},
                       {"--batch", std::to_string(batch)},
                       {"--batches", std::to_string(count)}};
    for (const Precision& precision : precisions)
      shared.emplace_back("--precisions", fmt::to_string(fmt::join(analysis::in_words(precision), " ")));
    require_same_on_all_ranks(world, shared);
  }

  const std::unique_ptr<LanguageModel> loaded = make_language_model(folder.config());
  LanguageModel& model = *loaded;
  folder.load_into(model);
  status.notes(notes_on_idle_formats(arguments.flags, precisions));
  status.say_hardware(device, config.device());
  const std::vector<Probe> probes = analysis::probe(
      world, model, device, precisions,
      status.with_progress({count, [&](int64_t index) { return samples.from_sample(index * batch); }}),
      [&](const Batch& part) { return next_token_loss(model, part); });
  require(std::isfinite(probes[0].exact_loss),
          "the loss of {} is non-finite even in FP32; `mantissa eval` names the tensor", arguments.model);
  if (!world.is_first()) return;
  arguments.json ? host().give(json_of(probes)) : print(probes);
}

}  // namespace

Command probe_command() {
  const auto arguments = std::make_shared<Arguments>();
  std::vector flags{flag("--model", "DIR", "a Hugging Face model folder or a checkpoint", arguments->model)};
  for (const char* field : {"precisions", "scale_rule", "group_size", "exclude", "device", "threads"})
    flags.push_back(config_flag(field, arguments->flags));
  add_data_flags(flags, arguments->flags);
  flags.insert(
      flags.end(),
      {flag("--config", "FILE", "a training config, for its recipes and the flags above",
            arguments->config_file),
       flag("--batches", "N", "batches to measure (default: 4)", arguments->batches),
       flag("--batch", "N", "sequences in a batch (default: about 768 tokens' worth)", arguments->batch),
       flag("--context", "N", "tokens in a sequence (default: the model's)", arguments->context),
       flag("--json", "print the results as JSON", arguments->json)});
  return {"probe",
          "See in seconds how far each precision moves a model's loss and gradient, by layer and GEMM",
          "mantissa probe --model run/model --data input.txt --precisions mxfp8,mxfp4-mxfp6,nvfp4",
          std::move(flags), [arguments](const World& world) { probe(*arguments, world); }};
}

}  // namespace mantissa::cli
