#include "cli/command.h"
#include "cli/outputs.h"
#include "cli/status.h"
#include "cli/train_config.h"
#include "core/check.h"
#include "core/files.h"
#include "core/json.h"
#include "core/text.h"
#include "workflows/data_settings.h"

namespace mantissa::cli {
namespace {

struct Arguments {
  std::string model;
  std::string out;
  TrainConfig flags;
  bool json = false;
};

void tokenize(const Arguments& arguments, const World& world) {
  require(!arguments.model.empty(), "name a model folder with --model");
  require(!arguments.flags.data().empty(), "there is no text; name some with --data");
  TrainConfig on_cpu = arguments.flags;
  on_cpu.set_device("cpu");
  choose_hardware(world, on_cpu);
  if (!world.is_first()) return;
  const std::filesystem::path folder = arguments.model;
  std::error_code absent;
  const CompanionFiles files = companion_files(folder);
  require(has_vocabulary(files) || exists(folder / "config.json", absent) || is_checkpoint(folder),
          "{} is not a folder with a tokenizer.json or a model", folder);
  require(lower_case(arguments.out).ends_with(".bin"),
          "name the token file with --out; it must end in .bin, by which it is known as one");
  // Only the tokenizer files are needed, so the folder may lack weights, or have a model that we cannot run.
  std::optional<ModelFolder> model;
  if (is_checkpoint(folder)) {
    model = open_model(folder);
  } else if (has_vocabulary(files)) {
    model = ModelFolder::with_tokenizer(folder, {}, false);
  } else {
    model = ModelFolder(folder);
  }
  const OutputFile claim(arguments.out,
                         inputs_of(folder, {arguments.flags.data().begin(), arguments.flags.data().end()}));

  Status status(world);
  status.note_idle(arguments.flags.has_device(), "--device", "tokenising takes the CPU");
  status.note_idle(arguments.flags.has_cache_dir(), "--cache-dir", "the tokens go to --out");
  if (!model || !model->has_tokenizer())
    status.note("the model has no tokenizer.json, so each byte is a token");
  DataOpener opener(arguments.flags, INT32_MAX, model ? &*model : nullptr, world, status.feedback());
  const TokenCounts counts = opener.write_tokens(arguments.out);
  opener.note_idle_settings();
  status.clear_progress();
  if (arguments.json)
    return fmt::print("{}\n", to_text({{"tokens", counts.tokens}, {"text_bytes", counts.text_bytes}}));
  fmt::print("{} from {} of text, saved in {}\n", counted(counts.tokens, "token"),
             describe_bytes(static_cast<double>(counts.text_bytes)), arguments.out);
}

}  // namespace

Command tokenize_command() {
  const auto arguments = std::make_shared<Arguments>();
  Flag device = config_flag("device", arguments->flags);
  device.help = "has no effect: tokenising takes the CPU";
  std::vector flags{flag("--model", "DIR", "a folder with a tokenizer.json", arguments->model),
                    flag("--out", "FILE.bin", "the token file, in llm.c's layout", arguments->out),
                    flag("--json", "print the counts as JSON", arguments->json), device,
                    config_flag("threads", arguments->flags)};
  add_data_flags(flags, arguments->flags);
  return {"tokenize", "Turn text or records into a token file with a model's tokenizer",
          "mantissa tokenize --model gpt2 --data input.txt --out input.bin", std::move(flags),
          [arguments](const World& world) { tokenize(*arguments, world); }};
}

}  // namespace mantissa::cli
