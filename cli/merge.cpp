#include "cli/command.h"
#include "cli/outputs.h"
#include "cli/status.h"
#include "cli/train_config.h"
#include "core/check.h"
#include "core/json.h"

namespace mantissa::cli {
namespace {

struct Arguments {
  std::string model, adapter, dtype, out;
  bool json = false;
  TrainConfig hardware;
};

void merge(const Arguments& arguments, const World& world) {
  const Device device = choose_hardware(world, arguments.hardware);
  if (!world.is_first()) return;
  Status status(world);
  const ModelFolder folder = status.open_model(arguments.model, arguments.adapter);
  require(folder.has_adapter() || folder.is_quantized() || is_checkpoint(arguments.model),
          "name an adapter's folder with --adapter");
  OutputFolder out(arguments.out);
  const DType dtype = dtype_to_save(arguments.dtype, folder);
  const std::unique_ptr<LanguageModel> model = load_frozen(folder);
  model->initialize(1, device);
  out.write(*model,
            {.dtype = dtype, .extras = folder.extras(), .unpack = true, .qat_formats = folder.qat_formats()});
  out.keep();
  if (arguments.json)
    return fmt::print("{}\n", to_text({{"bytes", ModelFolder(arguments.out).weight_bytes()}}));
  fmt::print("model saved in {}\n", arguments.out);
}

}  // namespace

Command merge_command() {
  const auto arguments = std::make_shared<Arguments>();
  return {
      "merge",
      "Add a LoRA adapter to its base model, or unpack a quantised model or a checkpoint, as plain weights",
      "mantissa merge --model gpt2 --adapter run/adapter --out merged",
      {flag("--model", "DIR", "the base model, quantised or not, or a checkpoint", arguments->model),
       flag("--adapter", "DIR", "an adapter, as PEFT saves them", arguments->adapter),
       flag("--dtype", "NAME", "fp32, bf16 or fp16 (default: the base's)", arguments->dtype),
       flag("--out", "DIR", "a new folder", arguments->out),
       flag("--json", "print the size as JSON", arguments->json), config_flag("device", arguments->hardware),
       config_flag("threads", arguments->hardware)},
      [arguments](const World& world) { merge(*arguments, world); }};
}

}  // namespace mantissa::cli
