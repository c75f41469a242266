#include "inference/generate.h"

#include <unistd.h>

#include <iostream>

#include "chat/chat_template.h"
#include "cli/command.h"
#include "cli/status.h"
#include "cli/train_config.h"
#include "core/check.h"
#include "core/json.h"
#include "workflows/data_settings.h"
#include "workflows/idle_settings.h"
#include "workflows/precision_choice.h"

namespace mantissa::cli {
namespace {

struct Arguments {
  std::string model, adapter;
  std::optional<std::string> prompt, system;
  bool chat = false;
  std::optional<int64_t> tokens, top_k;
  std::optional<double> temperature, top_p;
  bool ignore_end = false;
  std::string kv_cache = "auto";
  std::string config_file;
  std::string precision = "fp32";
  TrainConfig flags;
  bool json = false;
};

std::vector<int32_t> prompt_tokens(const std::string& text, const ModelFolder& folder,
                                   const Tokenizer& tokenizer) {
  std::vector<int32_t> tokens = tokenizer.prompt_prefix();
  std::ranges::copy(tokenizer.encode(text), std::back_inserter(tokens));
  if (!tokens.empty()) return tokens;
  const std::optional<int32_t> start = folder.has_tokenizer() ? folder.start_token() : std::nullopt;
  return start ? std::vector{*start} : tokenizer.encode("\n");
}

GenerateOptions options_of(const Arguments& arguments, const TrainConfig& config, const ModelFolder& folder) {
  GenerateOptions options;
  Sampling& sampling = options.sampling;
  sampling = {arguments.temperature.value_or(sampling.temperature), arguments.top_k.value_or(sampling.top_k),
              arguments.top_p.value_or(sampling.top_p), arguments.flags.seed()};
  options.tokens = arguments.tokens.value_or(options.tokens);
  // Without a tokenizer the ids are bytes, and any end token in the config is only a `transformers` default.
  if (!arguments.ignore_end && folder.has_tokenizer()) options.end_tokens = folder.end_tokens();
  options.precision = precision_named(arguments.precision, config).at_end();
  options.kv_cache = arguments.kv_cache;
  return options;
}

void write_now(std::string_view text) {
  require(std::fwrite(text.data(), 1, text.size(), stdout) == text.size() && std::fflush(stdout) == 0,
          "cannot write the text to standard output");
}

std::tm local_time() {
  const std::time_t now = std::time(nullptr);
  std::tm parts{};
  localtime_r(&now, &parts);
  return parts;
}

// The messages so far, and the prompt that they make.
class Conversation {
 public:
  Conversation(const TextFormat& text, const std::optional<std::string>& system)
      : tokenizer_(text.tokenizer), template_(text) {
    if (system) chat_.add("system", *system);
    lasting_ = std::ssize(chat_.messages);
  }

  const std::vector<int32_t>& end_tokens() const { return template_.end_tokens(); }
  // The prompt for the question. It leaves out the oldest turns if it would have more than `room` tokens.
  std::vector<int32_t> ask(const std::string& question, int64_t room) {
    asked_ = chat_;
    asked_.add("user", question);
    for (jinja::List& messages = asked_.messages;;
         messages.erase(messages.begin() + lasting_, messages.begin() + lasting_ + 2)) {
      std::vector<int32_t> prompt = tokenizer_.encode(template_.prompt(asked_, local_time()));
      if (std::ssize(prompt) <= room || std::ssize(messages) == lasting_ + 1) return prompt;
    }
  }

  // Only now does the question become part of the conversation.
  void answer(const std::string& text, Status& status) {
    if (asked_.messages.size() <= chat_.messages.size())
      status.note("the context is full, so the oldest turns are forgotten");
    chat_ = asked_;
    chat_.add("assistant", text);
  }

 private:
  Tokenizer tokenizer_;
  ChatTemplate template_;
  Chat chat_, asked_;
  int64_t lasting_;
};

// Reads the next line that is not blank from standard input.
std::optional<std::string> next_question() {
  for (std::string line;;) {
    if (isatty(STDIN_FILENO) != 0) std::fputs("> ", stderr);
    if (!std::getline(std::cin, line)) return {};
    if (line.ends_with('\r')) line.pop_back();
    if (line.find_first_not_of(" \t") != std::string::npos) return line;
  }
}

void run(const Arguments& arguments, const World& world) {
  const TrainConfig config = ConfigFile(arguments.config_file, arguments.flags).config();
  const bool converses = arguments.chat && !arguments.prompt;
  require(!converses || !arguments.json, "--json prints one answer, so with --chat it needs --prompt");
  const Device device = choose_hardware(world, arguments.flags);
  if (!world.is_first()) return;
  Status status(world);
  const ModelFolder folder = status.open_model(arguments.model, arguments.adapter);
  const TextFormat text = arguments.chat ? text_format_of(&folder) : TextFormat();
  const Tokenizer tokenizer = arguments.chat ? text.tokenizer : folder.tokenizer();
  require(
      folder.has_tokenizer() || (folder.takes_text() && folder.config().vocab <= 2 * tokenizer.size()),
      "{} has a vocabulary of {} but no tokenizer.json, so its tokens have no text; copy that file into it",
      arguments.model, folder.config().vocab);
  const std::string given = arguments.prompt.value_or("");
  note_unknown_bytes(tokenizer.unknown_bytes(given), status.feedback());
  GenerateOptions options = options_of(arguments, config, folder);
  std::optional<Conversation> conversation;
  if (arguments.chat) {
    if (text.chat_templates.empty()) status.note(kPlainTemplateNote);
    conversation.emplace(text, arguments.system);
    if (!arguments.ignore_end) options.end_tokens = conversation->end_tokens();
  }
  const int64_t context = folder.config().context,
                room = context - std::clamp<int64_t>(options.tokens, 0, context / 2);
  const std::vector<int32_t> prompt =
      conversation && !converses ? conversation->ask(given, room) : prompt_tokens(given, folder, tokenizer);
  status.note_if_unrounded(folder, options.precision);
  check_generation(folder.config(), prompt, options);

  status.note_idle(arguments.system && !arguments.chat, "--system", "there is no --chat");
  status.notes(notes_on_idle_formats(arguments.flags, {options.precision}));
  for (const auto& [name, is_set] :
       {std::pair("--top-k", arguments.top_k.has_value()), std::pair("--top-p", arguments.top_p.has_value())})
    status.note_idle(is_set && options.sampling.temperature == 0, name,
                     "--temperature 0 always takes the likeliest token");

  const std::unique_ptr<LanguageModel> loaded = load_frozen(folder);
  LanguageModel& model = *loaded;
  model.initialize(1, device, options.precision.compute);

  std::optional<Clock::time_point> first_token;
  // A text loses the space that its tokenizer puts first, but a continuation keeps it.
  const bool continues = !arguments.chat && !given.empty();
  bool has_begun = continues;
  const auto text_of = [&](std::span<const int32_t> ids, bool follows) {
    return follows ? tokenizer.decode_continuation(ids) : tokenizer.decode(ids);
  };
  options.on_token = [&](int32_t token) {
    if (!first_token) first_token = Clock::now();
    if (!arguments.json) write_now(text_of({&token, 1}, std::exchange(has_begun, true)));
  };
  if (converses) {
    while (const std::optional<std::string> question = next_question()) {
      const std::vector<int32_t> asked = conversation->ask(*question, room);
      if (std::ssize(asked) > context) {
        status.note(fmt::format("that message does not fit the context of {}, and is left out",
                                counted(context, "token")));
        continue;
      }
      const std::vector<int32_t> answer = generate(model, asked, options);
      write_now("\n");
      has_begun = false;
      conversation->answer(tokenizer.decode(answer), status);
      ++options.sampling.seed;  // or every answer would take the same draws
    }
    return;
  }
  const std::string echoed = arguments.chat ? "" : given;
  if (!arguments.json) write_now(echoed);
  const std::vector<int32_t> tokens = generate(model, prompt, options);
  if (!arguments.json) {
    // End the line before the shell's next prompt. The newline goes to stderr, as stdout holds only the text.
    if (isatty(STDOUT_FILENO) != 0 && isatty(STDERR_FILENO) != 0) status.say("");
    return;
  }
  const double rate = first_token ? static_cast<double>(tokens.size() - 1) / seconds_since(*first_token) : 0;
  fmt::print("{}\n", to_text({{"text", echoed + text_of(tokens, continues)},
                              {"prompt_ids", prompt},
                              {"ids", tokens},
                              {"tokens_per_s", rate},
                              {"peak_bytes", memory_use(device).peak_bytes}}));
}

}  // namespace

Command generate_command() {
  const auto arguments = std::make_shared<Arguments>();
  const auto text_flag = [](const char* name, const char* help, std::optional<std::string>& target) {
    return Flag{.name = name,
                .takes = Flag::Takes::one,
                .value_name = "TEXT",
                .help = help,
                .receive = [&target](const auto& values) { target = values[0]; },
                .takes_any_text = true};
  };
  Flag seed = config_flag("seed", arguments->flags);
  seed.help = "of the draws (default: 1)";
  std::vector flags{
      flag("--model", "DIR", "a Hugging Face model folder, quantised or not, or a checkpoint",
           arguments->model),
      flag("--adapter", "DIR", "a LoRA adapter to apply", arguments->adapter),
      text_flag("--prompt", "the text to continue, byte for byte, or with --chat the question",
                arguments->prompt),
      flag("--chat",
           "apply the chat template, and print only the answer; without --prompt, hold a conversation",
           arguments->chat),
      text_flag("--system", "with --chat, the system message", arguments->system),
      flag("--tokens", "N", "most tokens to add (default: 128)", arguments->tokens),
      flag("--temperature", "T", "0 always takes the likeliest token (default: 0.8)", arguments->temperature),
      flag("--top-k", "N", "draw only from the N likeliest tokens (default: all)", arguments->top_k),
      flag("--top-p", "P", "draw only from the likeliest that make up this probability (default: 1)",
           arguments->top_p),
      seed,
      flag("--ignore-end", "go on after the model's end-of-text token", arguments->ignore_end),
      flag("--kv-cache", "FORMAT", "bf16, fp16, fp8, int8, fp4, kivi4 or kivi2 (default: as the activations)",
           arguments->kv_cache),
      flag("--json", "print the text, its ids and the speed as JSON", arguments->json)};
  add_inference_flags(flags, arguments->precision, arguments->config_file, arguments->flags);
  return {"generate", "Continue a text with a model, or chat with it",
          "mantissa generate --model run/model --prompt 'ROMEO:' --tokens 200 --temperature 0.8",
          std::move(flags), [arguments](const World& world) { run(*arguments, world); }};
}

}  // namespace mantissa::cli
