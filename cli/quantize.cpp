#include <map>

#include "cli/calibration_flags.h"
#include "cli/format_flags.h"
#include "cli/host.h"
#include "cli/outputs.h"
#include "cli/status.h"
#include "cli/train_config.h"
#include "core/check.h"
#include "core/json.h"
#include "core/text.h"
#include "quant/layer_compression.h"
#include "quant/other_engines.h"
#include "workflows/divergence.h"

namespace mantissa::cli {
namespace {

struct Arguments {
  std::string model, out, dtype;
  std::string method = "rtn", sparse = "none";
  FormatFlags formats;
  CalibrationFlags calibration;
  std::optional<double> damping, smoothing;
  std::optional<int64_t> outliers;
  bool in_order = false, json = false;
  TrainConfig hardware;
};

CompressOptions options_of(const Arguments& arguments, const ModelFolder& folder,
                           const LanguageModel& model) {
  CompressOptions options;
  options.method = method_named(arguments.method);
  options.pruning = pruning_named(arguments.sparse);
  options.damping = arguments.damping.value_or(options.damping);
  options.smoothing = arguments.smoothing;
  options.outliers = arguments.outliers.value_or(options.outliers);
  options.activation_order = !arguments.in_order;
  options.formats = arguments.formats.resolve(folder, model, options);
  options.head = arguments.formats.head_format();
  options.validate();
  require(!options.needs_calibration() || !arguments.calibration.paths().empty(),
          "{} needs some text to calibrate on; name it with --data. Without any, --method rtn and --sparse "
          "magnitude work",
          options.method != CompressMethod::rtn
              ? "--method " + arguments.method
              : (options.pruning > Pruning::magnitude ? "--sparse " + arguments.sparse : "a static scale"));
  return options;
}

void note_idle_flags(const Arguments& arguments, const CompressOptions& options, Status& status) {
  const CompressMethod method = options.method;

  const LayerFormat& format = options.formats.begin()->second;
  const FormatFlags& flags = arguments.formats;
  const auto with_method = [&](bool applies, std::string_view flag) {
    status.note_idle(applies, flag, fmt::format("--method {} does not use it", arguments.method));
  };
  with_method(arguments.damping && !compensates(method) && options.pruning != Pruning::sparsegpt,
              "--damping");
  with_method(arguments.in_order && !compensates(method), "--no-activation-order");
  with_method(arguments.smoothing && method != CompressMethod::smoothquant, "--smoothing");
  with_method(arguments.outliers && method != CompressMethod::atom, "--outliers");
  if (arguments.calibration.paths().empty()) arguments.calibration.note_idle(status);
  status.note_idle(flags.group_size && format.weights.block_scale != BlockScale::fp32, "--group-size",
                   "this format's blocks have a fixed size");
  status.note_idle(!flags.scale_rule.empty() && format.weights.block_scale != BlockScale::e8m0,
                   "--scale-rule", "the weights are not in an MX format");
  status.note_idle(!flags.activation_scale.empty() && !format.inputs, "--activation-scale",
                   "the activations are not rounded");
}

std::vector<std::string> notes_on(const LanguageModel& model, const ModelFolder& folder,
                                  const CompressOptions& options, const std::vector<LayerReport>& reports) {
  std::vector<std::string> notes;
  std::map<std::string, std::vector<std::string>> layers_by_fallback;
  for (const LayerReport& report : reports) {
    for (const std::string& fallback : report.fallbacks) layers_by_fallback[fallback].push_back(report.layer);
  }
  notes.reserve(layers_by_fallback.size());
  for (const auto& [fallback, layers] : layers_by_fallback)
    notes.push_back(fmt::format("fallback in {}: {}",
                                layers.size() == 1 ? layers[0] : counted(std::ssize(layers), "layer"),
                                fallback));
  if (!folder.qat_formats().empty() &&
      (options.formats != folder.qat_formats() || options.method != CompressMethod::rtn ||
       options.pruning != Pruning::none))
    notes.emplace_back(
        "these are not the values that its QAT trained on; for those, give only --model and --out");
  std::ranges::move(notes_on_other_engines(model, options.formats.begin()->second),
                    std::back_inserter(notes));
  return notes;
}

double bits_each(int64_t bytes, int64_t weights) {
  return 8 * static_cast<double>(bytes) / static_cast<double>(weights);
}

void print(const Arguments& arguments, const std::vector<LayerReport>& reports, int64_t bytes_before,
           const std::vector<std::string>& notes, const Divergence& divergence) {
  Json layers;
  Table table{{"layer", "bits", "weight error"}};
  if (reports[0].output_error) table[0].emplace_back("output error");
  int64_t bytes = 0, weights = 0;
  for (const LayerReport& report : reports) {
    const double bits = bits_each(report.bytes, report.weights),
                 output_error = report.output_error.value_or(NAN);
    layers.push_back({{"layer", report.layer},
                      {"bits_per_weight", bits},
                      {"weight_error", report.weight_error},
                      {"output_error", output_error},
                      {"fallbacks", report.fallbacks}});
    table.push_back({report.layer, fmt::format("{:.2f}", bits),
                     fmt::format("{:.2f}%", 100 * report.weight_error),
                     fmt::format("{:.2f}%", 100 * output_error)});
    table.back().resize(table[0].size());
    bytes += report.bytes;
    weights += report.weights;
  }
  const int64_t bytes_after = ModelFolder(arguments.out).weight_bytes();
  if (arguments.json) {
    Json json{{"layers", layers},
              {"bits_per_weight", bits_each(bytes, weights)},
              {"bytes", bytes_after},
              {"input_bytes", bytes_before},
              {"notes", notes}};
    if (divergence.tokens() > 0)
      json.update({{"kl", divergence.kl()}, {"top1_agreement", divergence.top1_agreement()}});
    return host().give(to_text(json) + "\n");
  }
  print_table(table);
  fmt::print("\n{:.2f} bits per weight in those layers; the model went from {} to {}\n",
             bits_each(bytes, weights), describe_bytes(static_cast<double>(bytes_before)),
             describe_bytes(static_cast<double>(bytes_after)));
  if (divergence.tokens() > 0)
    fmt::print(
        "on {} of --data, the KL divergence from the original is {:.6f}, and {:.1f}% of the likeliest tokens "
        "agree\n",
        counted(divergence.tokens(), "token"), divergence.kl(), 100 * divergence.top1_agreement());
  fmt::print("model saved in {}\n", arguments.out);
}

void quantize(const Arguments& arguments, const World& world) {
  const Device device = choose_hardware(world, arguments.hardware);
  if (!world.is_first()) return;
  Status status(world);
  const ModelFolder folder = status.open_model(arguments.model);
  require(!folder.is_quantized(),
          "{} is quantised already, and rounding again would add to its error; start from the model before "
          "quantising",
          arguments.model);
  OutputFolder out(arguments.out);
  std::unique_ptr<LanguageModel> loaded = load_frozen(folder);
  LanguageModel& model = *loaded;
  CompressOptions options = options_of(arguments, folder, model);
  const DType dtype = dtype_to_save(arguments.dtype, folder);
  note_idle_flags(arguments, options, status);
  CalibrationFlags::Windows windows{};
  const int64_t streams = options.method == CompressMethod::yaqa ? folder.config().layers + 2 : 1;
  if (!arguments.calibration.paths().empty())
    windows = arguments.calibration.open(folder, device, status, options.needs_calibration() ? streams : 0);
  options.calibration = windows.calibration;

  const LayerFormat& first = options.formats.begin()->second;
  status.say("weights    " + describe(first.weights));
  if (first.inputs) status.say("inputs     " + describe(*first.inputs));
  if (options.head) status.say("head       " + describe(options.head->weights));
  status.say_hardware(device, arguments.hardware.device());
  options.device = device;
  options.progress = status.bar("quantising");
  const std::vector<LayerReport> reports = compress(model, options);
  out.write(model, {.dtype = dtype, .extras = folder.extras()});

  const std::vector<std::string> notes = notes_on(model, folder, options, reports);
  loaded = nullptr;
  Divergence divergence;
  if (windows.trial.count > 0)
    divergence = divergence_by_blocks(ModelFolder(arguments.out), folder, windows.trial, device,
                                      status.bar("comparing"));
  divergence.kl();  // refuses a model that overflows
  out.keep();
  status.clear_progress();
  for (const std::string& note : notes) status.note(note);
  print(arguments, reports, folder.weight_bytes(), notes, divergence);
}

}  // namespace

Command quantize_command() {
  const auto arguments = std::make_shared<Arguments>();
  std::vector flags{
      flag("--model", "DIR", "a Hugging Face model folder or a checkpoint", arguments->model),
      flag("--out", "DIR", "a new folder", arguments->out),
      flag("--method", "NAME", "rtn, or with --data gptq, yaqa, awq, smoothquant or atom (default: rtn)",
           arguments->method),
      flag("--sparse", "SCORE", "prune to 2:4 by magnitude, or with --data by wanda or sparsegpt",
           arguments->sparse),
      flag("--dtype", "NAME", "fp32, bf16 or fp16, for the matrices that are not packed (default: as stored)",
           arguments->dtype),
      flag("--damping", "X",
           "for gptq, yaqa and sparsegpt, as a share of the inputs' mean square (default: 0.01)",
           arguments->damping),
      flag("--no-activation-order", "gptq and yaqa take the channels as they come, not the busiest first",
           arguments->in_order),
      flag("--smoothing", "ALPHA",
           "how much of the activations' range smoothquant moves to the weights (default: each layer's best)",
           arguments->smoothing),
      flag("--outliers", "N", "atom's INT8 channels, up to a quarter of a layer's (default: 128)",
           arguments->outliers),
      flag("--json", "print the errors and sizes as JSON", arguments->json)};
  arguments->formats.add_to(flags);
  arguments->calibration.add_to(flags);
  for (const char* field : {"device", "threads"}) flags.push_back(config_flag(field, arguments->hardware));
  return {"quantize", "Pack a model's linear layers in a low-bit format, and perhaps prune them",
          "mantissa quantize --model gpt2 --format int4 --method gptq --data input.txt --out gpt2-int4",
          std::move(flags), [arguments](const World& world) { quantize(*arguments, world); }};
}

}  // namespace mantissa::cli
