#include <fmt/ranges.h>

#include <cmath>

#include "analysis/estimates/memory.h"
#include "analysis/recipe_words.h"
#include "autograd/loss.h"
#include "cli/command.h"
#include "cli/host.h"
#include "cli/status.h"
#include "cli/train_config.h"
#include "core/check.h"
#include "core/communicator.h"
#include "core/device_runtime.h"
#include "core/json.h"
#include "core/text.h"
#include "data/packing.h"
#include "data/samples.h"
#include "nn/kv_cache.h"
#include "parallel/together.h"
#include "train/engine.h"
#include "workflows/data_settings.h"
#include "workflows/divergence.h"
#include "workflows/idle_settings.h"
#include "workflows/precision_choice.h"
#include "workflows/teacher.h"

namespace mantissa::cli {
namespace {

struct Arguments {
  std::string model, adapter, reference;

  std::optional<int64_t> context, tokens;
  std::string kv_cache;
  std::string precision = "fp32";
  std::string config_file;
  TrainConfig flags;
  bool json = false;
};

struct Result {
  Evaluation evaluation;
  double cache_bytes_per_token = 0;
  Divergence divergence;
};

Result measure(const Arguments& arguments, const World& world) {
  const Device device = choose_hardware(world, arguments.flags);
  const Precision precision =
      precision_named(arguments.precision, ConfigFile(arguments.config_file, arguments.flags).config())
          .at_end();
  Status status(world);
  const ModelFolder folder = status.open_model(arguments.model, arguments.adapter);
  const TransformerConfig& config = folder.config();
  std::optional<ModelFolder> reference_folder;
  if (!arguments.reference.empty()) reference_folder = open_model(arguments.reference, world.is_first());
  const int64_t context = arguments.context.value_or(
      std::min(config.context, reference_folder ? reference_folder->config().context : INT64_MAX));
  require_context_fits(context, config);
  if (!arguments.kv_cache.empty()) KvCache(1, arguments.kv_cache).clear();  // refuses an unknown format early
  const int64_t pass = sequences_per_pass(context, device);
  estimates::Workload work{config, precision, context, pass};
  work.frozen = estimates::Frozen::of(folder);
  double bytes = estimates::evaluation_bytes(work, device);
  if (reference_folder) {
    require_teacher_fits("--reference", *reference_folder, config.vocab, context);
    require_same_tokens("--reference", *reference_folder, &folder);
    work = {reference_folder->config(), Precision("fp32"), context, pass};
    work.frozen = estimates::Frozen::of(*reference_folder);
    bytes += estimates::evaluation_bytes(work, device);
  }
  require_memory(device, bytes, world.communicator().ranks_on_node(), "evaluating " + arguments.model,
                 "try a shorter --context");
  DataOpener opener(arguments.flags, config.vocab, &folder, world, status.feedback());
  const Dataset data = opener.data();
  opener.note_idle_settings();
  status.note_idle(arguments.flags.data_weights_size() > 1 && arguments.tokens.value_or(0) == 0 &&
                       data.sources.size() == static_cast<size_t>(arguments.flags.data_size()),
                   "--data-weights", "all of the data is measured; they share --eval-tokens");
  // A cache knows nothing of documents, so there each record gets a row of its own.
  const auto [batches, notes] = batches_in_order(
      data, pass * world.size(), {context, arguments.tokens.value_or(0), !arguments.kv_cache.empty()});
  status.notes(notes);

  if (world.size() > 1) {
    require_same_on_all_ranks(world, sampling_settings(data));
    require_same_on_all_ranks(
        world, {{"--model", fingerprint_of_weights(arguments.model)},
                {"--adapter", arguments.adapter.empty() ? "" : fingerprint_of_weights(arguments.adapter)},
                {"--reference", reference_folder ? fingerprint_of_weights(arguments.reference) : ""},
                {"--data", data.checksum()},
                {"--context", std::to_string(context)},
                {"--eval-tokens", std::to_string(arguments.tokens.value_or(0))},
                {"--kv-cache", arguments.kv_cache},
                {"--precision", fmt::to_string(fmt::join(analysis::in_words(precision), " "))}});
  }
  const std::unique_ptr<LanguageModel> loaded = load_frozen(folder);
  LanguageModel& model = *loaded;
  Engine engine(world, model, {.precision = precision, .device = device});
  status.say_hardware(device, arguments.flags.device());
  status.note_if_unrounded(folder, precision);
  status.notes(notes_on_idle_formats(arguments.flags, {precision}));
  const int64_t asked = std::min(data.size() - 1, arguments.tokens > 0 ? *arguments.tokens : INT64_MAX);
  if (data.sources.size() == 1 && !data.has_packed() && asked > context && asked % context != 0)
    status.note(fmt::format("the last {} fill no whole window of {}, and are not measured",
                            counted(asked % context, "token"), context));

  if (lower_case(arguments.kv_cache).starts_with("kivi") && context <= 128)
    status.note("KIVI keeps up to 64 of the newest tokens in FP16, which is much of so short a --context");

  std::optional<Teacher> reference;
  if (reference_folder) reference.emplace(*reference_folder, device, DType::fp32);
  Result result;
  const auto logits_of = [&](const Batch& batch) {
    if (arguments.kv_cache.empty()) return model(batch.inputs, sequences_of(batch));
    KvCache cache(context, arguments.kv_cache);
    const Logits logits = model(batch.inputs, cache);
    result.cache_bytes_per_token =
        static_cast<double>(cache.bytes()) / static_cast<double>(batch.inputs.elements());
    return logits;
  };
  result.evaluation = engine.evaluate(status.with_progress(batches), [&](const Batch& batch) {
    const Logits logits = logits_of(batch);
    return reference ? result.divergence.add(logits, (*reference)(batch), batch.targets)
                     : cross_entropy(logits, batch.targets);
  });
  if (reference) result.divergence.sum_over(world);
  return result;
}

void evaluate(const Arguments& arguments, const World& world) {
  const auto [result, cache_bytes, divergence] = measure(arguments, world);
  require(result.non_finite.empty(), "the loss is non-finite; the first non-finite tensor is {}",
          result.non_finite);
  const double kl = divergence.kl();
  if (!world.is_first()) return;
  const double perplexity = std::exp(result.loss);
  if (arguments.json) {
    Json json{{"loss", result.loss}, {"perplexity", perplexity}, {"tokens", result.count}};
    if (cache_bytes > 0) json["kv_bytes_per_token"] = cache_bytes;
    if (!arguments.reference.empty())
      json.update({{"kl", kl}, {"top1_agreement", divergence.top1_agreement()}});
    return host().give(to_text(json) + "\n");
  }
  fmt::print("loss {:.6f}\nperplexity {:.4f}\ntokens {}\n", result.loss, perplexity, result.count);
  if (cache_bytes > 0) fmt::print("kv_bytes_per_token {:.0f}\n", cache_bytes);
  if (!arguments.reference.empty())
    fmt::print("kl {:.6f}\ntop1_agreement {:.4f}\n", kl, divergence.top1_agreement());
}

}  // namespace

Command eval_command() {
  const auto arguments = std::make_shared<Arguments>();
  std::vector flags{
      flag("--model", "DIR", "a Hugging Face model folder, quantised or not, or a checkpoint",
           arguments->model),
      flag("--adapter", "DIR", "a LoRA adapter to apply", arguments->adapter),

      flag("--reference", "DIR",
           "also measure the KL divergence from this model, and how often both pick the same token",
           arguments->reference),
      flag("--context", "N", "tokens in a sequence (default: the model's)", arguments->context),
      flag("--eval-tokens", "N", "most tokens to measure (default: all)", arguments->tokens),
      flag("--kv-cache", "FORMAT", "attend through a cache in bf16, fp16, fp8, int8, fp4, kivi4 or kivi2",
           arguments->kv_cache),
      flag("--json", "print the result as JSON", arguments->json)};
  add_inference_flags(flags, arguments->precision, arguments->config_file, arguments->flags);
  add_data_flags(flags, arguments->flags);
  return {"eval", "Measure a model's loss on some data",
          "mantissa eval --model run/model --data held-out.txt --precision mxfp4-mxfp6", std::move(flags),
          [arguments](const World& world) { evaluate(*arguments, world); }};
}

}  // namespace mantissa::cli
