#include "analysis/probe.h"

#include <fmt/ranges.h>

#include <algorithm>

#include "analysis/estimates/memory.h"
#include "analysis/recipe_words.h"
#include "cli/status.h"
#include "cli/train_config.h"
#include "core/check.h"
#include "core/communicator.h"
#include "core/device_runtime.h"
#include "core/json.h"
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

using analysis::LayerProbe;
using analysis::Probe;

constexpr int64_t kTokensPerBatch = 768;

struct Arguments {
  std::string model, config_file;
  TrainConfig flags;
  std::optional<int64_t> batches, batch, context;
  bool json = false;
};

double percent_of_loss(double shift, const Probe& probe) { return 100 * shift / probe.exact_loss; }

// The probe's place in the ranking, where 1 has the gradient that is closest to FP32's.
int64_t rank_of(const Probe& probe, const std::vector<Probe>& all) {
  const auto score = [](const Probe& one) {
    return std::isnan(one.gradient.cosine()) ? -2 : one.gradient.cosine();
  };
  return 1 + std::ranges::count_if(all, [&](const Probe& other) { return score(other) > score(probe); });
}

Json to_json(const analysis::ByGemm& agreements) {
  Json json;
  for (size_t gemm = 0; gemm < agreements.size(); ++gemm)
    json[std::string(kGemmNames[gemm])] = agreements[gemm].cosine();
  return json;
}

double flipped_share(const Probe& probe) {
  double flipped = 0, choices = 0;
  for (const analysis::RoutingProbe& layer : probe.routing) {
    flipped += layer.flipped;
    choices += layer.choices;
  }
  return flipped / choices;
}

Json to_json(const std::vector<Probe>& probes) {
  Json results = Json::array();
  for (const Probe& probe : probes) {
    Json& result = results.emplace_back(
        Json{{"precision", probe.precision},
             {"rank", rank_of(probe, probes)},
             {"loss", probe.loss},
             {"loss_shift_percent", percent_of_loss(probe.loss - probe.exact_loss, probe)},
             {"gradient_cosine", probe.gradient.cosine()},
             {"gradient_cosine_by_gemm", to_json(probe.by_gemm)},
             {"keep", Json::array()}});
    for (const LayerProbe* layer : probe.layers_to_keep()) result["keep"].push_back(layer->name);
    if (!probe.routing.empty()) result["routing_flips"] = flipped_share(probe);
    for (const auto& [name, flipped, choices] : probe.routing)
      result["routing"].push_back(
          {{"layer", name}, {"flipped", std::llround(flipped)}, {"choices", std::llround(choices)}});
    for (const LayerProbe& layer : probe.layers) {
      result["layers"].push_back({{"layer", layer.name},
                                  {"loss_shift_percent", percent_of_loss(layer.loss_shift, probe)},
                                  {"gradient_cosine", layer.gradient.cosine()},
                                  {"product_cosine_by_gemm", to_json(layer.products)}});
    }
  }
  return {{"fp32_loss", probes[0].exact_loss}, {"results", results}};
}

std::vector<std::string> row_of(const std::string& name, double shift, const analysis::Agreement& gradient,
                                const analysis::ByGemm& gemms) {
  std::vector row{name, fmt::format("{:+.3f}%", shift), fmt::format("{:.5f}", gradient.cosine())};
  for (const analysis::Agreement& gemm : gemms) row.push_back(fmt::format("{:.5f}", gemm.cosine()));
  return row;
}

Table table_of(const char* what) {
  return {{what, "loss shift", "gradient", "forward", "input grad", "weight grad"}};
}

void print_layers(const Probe& probe) {
  Table table = table_of("layer");
  for (const LayerProbe& layer : probe.layers)
    table.push_back(
        row_of(layer.name, percent_of_loss(layer.loss_shift, probe), layer.gradient, layer.products));
  fmt::print("\n{}\n", probe.precision);
  print_table(table);
  for (const auto& [name, flipped, choices] : probe.routing)
    fmt::print("{} flips {:.2f}% of its routing choices\n", name, 100 * flipped / choices);
  std::string names;
  double carried = 0;
  for (const LayerProbe* layer : probe.layers_to_keep()) {
    names += " " + layer->name;
    carried += layer->loss_shift;
  }
  if (names.empty()) return fmt::print("No layer needs a higher precision for the forward GEMM's sake.\n");
  fmt::print("Keep these in higher precision, for {:.0f}% of the shift: --exclude{}\n",
             100 * carried / probe.summed_loss_shift(), names);
}

void print(const std::vector<Probe>& probes) {
  fmt::print(
      "By layer: the loss shift that it causes (an estimate), the cosine of its gradient to FP32's,\nand "
      "that of each of its products from exact operands.\n");
  std::ranges::for_each(probes, print_layers);
  Table table = table_of("precision");
  if (!probes[0].routing.empty()) table[0].emplace_back("routing flips");
  table[0].emplace_back("rank");
  for (const Probe& probe : probes) {
    table.push_back(row_of(probe.precision, percent_of_loss(probe.loss - probe.exact_loss, probe),
                           probe.gradient, probe.by_gemm));
    if (!probe.routing.empty()) table.back().push_back(fmt::format("{:.2f}%", 100 * flipped_share(probe)));
    table.back().push_back(std::to_string(rank_of(probe, probes)));
  }
  fmt::print(
      "\nThe whole model: the shift from FP32's loss of {:.4f}, the cosine of the gradient to FP32's,\nand "
      "the same with only one GEMM rounded.\n\n",
      probes[0].exact_loss);
  print_table(table);
}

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
  arguments.json ? fmt::print("{}\n", to_text(to_json(probes))) : print(probes);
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
