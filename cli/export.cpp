#include "cli/calibration_flags.h"
#include "cli/outputs.h"
#include "cli/train_config.h"
#include "core/check.h"
#include "core/json.h"
#include "core/text.h"
#include "quant/gguf.h"

namespace mantissa::cli {
namespace {

struct Arguments {
  std::string model, type, out;
  CalibrationFlags calibration;
  bool json = false;
  TrainConfig hardware;
};

void run(const Arguments& arguments, const World& world) {
  const Device device = choose_hardware(world, arguments.hardware);
  if (!world.is_first()) return;
  Status status(world);
  const ModelFolder folder = status.open_model(arguments.model);
  require(!arguments.type.empty(), "name a type with --gguf, such as f16, q8_0 or q4_k_m");
  const OutputFile claim(arguments.out, inputs_of(arguments.model, arguments.calibration.paths()));
  GgufOptions options{arguments.type, std::filesystem::path(arguments.out).stem()};
  if (!arguments.calibration.paths().empty()) {
    options.calibration = arguments.calibration.open(folder, device, status).calibration;
    options.device = device;
  } else {
    arguments.calibration.note_idle(status);
  }
  options.progress = status.bar("exporting");
  const GgufReport report = export_gguf(folder, arguments.out, options);

  status.clear_progress();
  for (const std::string& note : report.notes) status.note(note);
  if (arguments.json) {
    return fmt::print("{}\n", to_text({{"bytes", report.bytes},
                                       {"bits_per_weight", report.bits_per_weight},
                                       {"tensors", report.tensors},
                                       {"tensors_with_kept_codes", report.kept},
                                       {"notes", report.notes}}));
  }
  std::string tensors;
  for (const auto& [type, count] : report.tensors)
    tensors += fmt::format("{}{} {}", tensors.empty() ? "" : ", ", count, type);
  fmt::print("tensors: {}{}\n{:.2f} bits per weight in the blocks' linear layers\n{} saved in {}\n", tensors,
             report.kept > 0 ? fmt::format("; {} keep the model's own codes", report.kept) : "",
             report.bits_per_weight, describe_bytes(static_cast<double>(report.bytes)), arguments.out);
}

}  // namespace

Command export_command() {
  const auto arguments = std::make_shared<Arguments>();
  std::vector flags{
      flag("--model", "DIR", "a Hugging Face model folder, quantised or not, or a checkpoint",
           arguments->model),
      flag("--gguf", "TYPE", "f32, f16, bf16, q8_0, q4_0, q4_1, mxfp4, q3_k_m, q4_k_m, q5_k_m or q6_k",
           arguments->type),
      flag("--out", "FILE.gguf", "the file to write", arguments->out),
      flag("--json", "print the sizes as JSON", arguments->json)};
  arguments->calibration.add_to(flags);
  for (const char* field : {"device", "threads"}) flags.push_back(config_flag(field, arguments->hardware));
  return {"export",
          "Write a model and its tokenizer as a GGUF file for llama.cpp; --data adds an importance matrix",
          "mantissa export --model gpt2 --gguf q4_k_m --out gpt2.gguf", std::move(flags),
          [arguments](const World& world) { run(*arguments, world); }};
}

}  // namespace mantissa::cli
