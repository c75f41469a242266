#include <cmath>

#include "core/check.h"
#include "core/device_runtime.h"
#include "core/json.h"
#include "nn/model_folder.h"
#include "parallel/engine.h"
#include "recipes/cli/command.h"
#include "recipes/cli/flag_values.h"
#include "recipes/cli/precision_choice.h"
#include "recipes/cli/status.h"
#include "recipes/data/windows.h"
#include "recipes/estimates/memory.h"

namespace mantissa::cli {
namespace {

// Enough rows for the GEMMs to run at full speed.
int64_t tokens_per_pass(Device device) { return device == Device::cpu ? 2048 : 16384; }

struct Arguments {
  std::string model;
  std::vector<std::string> data;
  std::optional<int64_t> context;
  std::string precision = "fp32";
  std::string scale_rule;
  std::string config_file;
  std::string device = "auto";
  std::optional<int64_t> threads;
  bool json = false;
};

TrainConfig recipes_and_rule(const Arguments& arguments) {
  TrainConfig flags;
  if (!arguments.scale_rule.empty()) flags.set_scale_rule(arguments.scale_rule);
  return MergedConfig(arguments.config_file, flags).config();
}

Evaluation measure(const Arguments& arguments, const World& world) {
  require(!arguments.model.empty(), "name a model folder with --model");
  const Device device = choose_hardware(world, arguments.device, arguments.threads);
  const Precision precision =
      after_last_switch(precision_named(arguments.precision, recipes_and_rule(arguments)));
  const ModelFolder folder(arguments.model);
  const TransformerConfig& config = folder.config();
  const int64_t context = arguments.context.value_or(config.context);
  require_context_fits(context, config);
  const int64_t pass = std::max<int64_t>(tokens_per_pass(device) / context, 1);
  require_memory(device, estimates::evaluation_bytes({config, precision, context, pass}, device),
                 world.communicator().ranks_on_node(), "evaluating " + arguments.model,
                 "try a shorter --context");
  const Corpus corpus({arguments.data.begin(), arguments.data.end()},
                      {config.vocab, !folder.has_tokenizer()});
  const Batches batches = consecutive_windows(corpus, {.batch = pass * world.size(), .context = context});

  Transformer model(config);
  folder.load_into(model);
  Engine engine(world, model, {.precision = precision, .device = device});
  Status status(world);
  status.say_hardware(device, arguments.device);
  for (const std::string& note : folder.notes()) status.say("note       " + note);
  return engine.evaluate(status.with_progress(batches), [&](const Batch& batch) {
    return cross_entropy(model(batch.inputs), batch.targets);
  });
}

void evaluate(const Arguments& arguments, const World& world) {
  const Evaluation result = measure(arguments, world);
  require(result.non_finite.empty(), "the loss is non-finite; the first non-finite tensor is {}",
          result.non_finite);
  if (!world.is_first()) return;
  const double perplexity = std::exp(result.loss);
  if (arguments.json) {
    fmt::print("{}\n",
               to_text({{"loss", result.loss}, {"perplexity", perplexity}, {"tokens", result.count}}));
  } else {
    fmt::print("loss {:.6f}\nperplexity {:.4f}\ntokens {}\n", result.loss, perplexity, result.count);
  }
}

}  // namespace

Command eval_command() {
  const auto arguments = std::make_shared<Arguments>();
  return {
      "eval",
      "Measure a model's loss over all consecutive windows of some data",
      "mantissa eval --model run/model --data held-out.txt --precision mxfp4-mxfp6",
      {flag("--model", "DIR", "a Hugging Face model folder", arguments->model),
       flag("--data", "PATH...", "text, plain or gzip, or .bin token files", arguments->data),
       flag("--context", "N", "tokens in a window (default: the model's)", arguments->context),
       flag("--precision", "NAME", "a preset, or a recipe of --config (default: fp32)", arguments->precision),
       flag("--config", "FILE", "a training config, for its recipes, scale rule and excluded layers",
            arguments->config_file),
       flag("--scale-rule", "RULE", "floor, ceil or nearest, for MX formats (default: the preset's)",
            arguments->scale_rule),
       flag("--device", "NAME", "auto, cpu or cuda (default: auto)", arguments->device),
       flag("--threads", "N", "per rank (default: the rank's share of the cores)", arguments->threads),
       flag("--json", "print the result as JSON", arguments->json)},
      [arguments](const World& world) { evaluate(*arguments, world); }};
}

}  // namespace mantissa::cli
