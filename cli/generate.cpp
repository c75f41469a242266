#include "inference/generate.h"

#include <unistd.h>

#include <iostream>
#include <set>

#include "cli/conversation.h"
#include "cli/host.h"
#include "cli/inference_flags.h"
#include "cli/train_config.h"
#include "core/check.h"
#include "core/json.h"
#include "data/records/record.h"
#include "workflows/data_settings.h"

namespace mantissa::cli {
namespace {

struct Arguments {
  InferenceFlags inference;
  std::optional<std::string> prompt, system;
  std::string prompts;
  bool chat = false;
  std::optional<int64_t> tokens, top_k;
  std::optional<double> temperature, top_p;
  bool ignore_end = false;
  bool json = false;
};

void write_now(std::string_view text) {
  require(std::fwrite(text.data(), 1, text.size(), stdout) == text.size() && std::fflush(stdout) == 0,
          "cannot write the text to standard output");
}

// Reads the next line that is not blank from standard input.
std::optional<std::string> next_question() {
  for (std::string line;;) {
    if (isatty(STDIN_FILENO) != 0) std::fputs("> ", stderr);
    if (!std::getline(std::cin, line)) return {};
    if (line.ends_with('\r')) line.pop_back();
    if (line.find_first_not_of(" \t") != std::string::npos) return line;
  }
}

struct Answer {
  std::string prompt;
  std::vector<int32_t> prompt_ids, ids{};
  std::optional<int64_t> seed{};  // in place of --seed
  InferenceResult completion{};
};

class Generation {
 public:
  Generation(const Arguments& arguments, Device device, Status& status)
      : arguments_(arguments), device_(device), status_(status), setup_(arguments.inference, device, status) {
    if (const std::string lack = setup_.lack_of_text(); !lack.empty()) throw Error(lack);
    Sampling& sampling = usual_.sampling;
    sampling = {arguments.temperature.value_or(sampling.temperature),
                arguments.top_k.value_or(sampling.top_k), arguments.top_p.value_or(sampling.top_p),
                arguments.inference.config.seed()};
    usual_.tokens = arguments.tokens.value_or(usual_.tokens);
    check({0});
    if (arguments.chat) {
      const TextFormat text = text_format_of(&setup_.folder());
      if (text.chat_templates.empty()) status.note(kPlainTemplateNote);
      conversation_.emplace(text, arguments.system);
    }
    if (!arguments.ignore_end)
      end_tokens_ = conversation_ ? conversation_->end_tokens() : setup_.end_tokens();
    status.note_idle(arguments.system && !arguments.chat, "--system", "there is no --chat");
    for (const auto& [name, is_set] : {std::pair("--top-k", arguments.top_k.has_value()),
                                       std::pair("--top-p", arguments.top_p.has_value())})
      status.note_idle(is_set && sampling.temperature == 0, name,
                       "--temperature 0 always takes the likeliest token");
  }

  void run() {
    if (!arguments_.prompts.empty()) return answer_all();
    conversation_ && !arguments_.prompt ? converse(*conversation_) : answer_one();
  }

 private:
  int64_t context() const { return setup_.folder().config().context; }
  int64_t room_for_prompt() const { return context() - std::min(usual_.tokens, context() / 2); }
  void check(const std::vector<int32_t>& prompt) const {
    check_generation(setup_.folder().config(), prompt,
                     {.tokens = usual_.tokens, .sampling = usual_.sampling});
  }

  Answer asking(const std::string& prompt) {
    unknown_bytes_ += setup_.tokenizer().unknown_bytes(prompt);
    Answer answer{
        prompt, conversation_ ? conversation_->ask(prompt, room_for_prompt()) : setup_.prompt_tokens(prompt)};
    check(answer.prompt_ids);
    return answer;
  }

  // A text loses the space that its tokenizer puts first, but a continuation keeps it.
  std::string text_of(const Answer& answer, size_t first = 0) const {
    const std::span ids = std::span(answer.ids).subspan(first);
    const bool follows = first > 0 || (!conversation_ && !answer.prompt.empty());
    return follows ? setup_.tokenizer().decode_continuation(ids) : setup_.tokenizer().decode(ids);
  }
  std::string echo_of(const Answer& answer) const { return conversation_ ? "" : answer.prompt; }

  InferenceEngine& start(std::span<const Answer> answers) {
    note_unknown_bytes(unknown_bytes_, status_.feedback());
    int64_t longest = 0;
    for (const Answer& answer : answers)
      longest = std::max(
          longest, std::min(context(), std::ssize(answer.prompt_ids) + std::min(usual_.tokens, context())));
    if (answers.size() == 1) return setup_.start(longest);
    // Each needs whole blocks, and one to spare.
    return setup_.start((longest + 64) * std::min(std::ssize(answers), setup_.options().max_running));
  }

  void generate(InferenceEngine& engine, std::span<Answer> answers, bool prints) {
    size_t finished = 0;
    const Progress progress = answers.size() > 1 ? status_.bar("generating") : Progress();
    for (Answer& answer : answers) {
      InferenceRequest request = usual_;
      request.prompt = answer.prompt_ids;
      if (answer.seed) request.sampling.seed = *answer.seed;
      request.on_token = [this, &answer, prints](const ScoredToken& token) {
        host().throw_if_interrupted();
        if (std::ranges::count(end_tokens_, token.id) > 0) return false;
        answer.ids.push_back(token.id);
        if (prints) write_now(text_of(answer, answer.ids.size() - 1));
        return true;
      };
      request.on_finish = [&](const InferenceResult& completion) {
        if (completion.finish == FinishReason::error) throw Error(completion.error);
        answer.completion = completion;
        if (progress) progress(static_cast<double>(++finished) / static_cast<double>(answers.size()));
      };
      engine.submit(std::move(request));
    }
    const Clock::time_point began = Clock::now();
    while (engine.stats().generated_tokens == 0 && engine.step()) {
    }
    const Clock::time_point first_token = Clock::now();
    const int64_t early = engine.stats().generated_tokens;
    speed_["first_token_s"] = seconds_since(began);
    engine.run();
    speed_["tokens_per_s"] =
        static_cast<double>(engine.stats().generated_tokens - early) / seconds_since(first_token);
    speed_["peak_bytes"] = memory_use(device_).peak_bytes;
    status_.clear_progress();
  }

  Json record_of(const Answer& answer) const {
    Json record{
        {"text", echo_of(answer) + text_of(answer)}, {"prompt_ids", answer.prompt_ids}, {"ids", answer.ids}};
    add_tokens_per_pass({&answer, 1}, record);
    return record;
  }

  void add_tokens_per_pass(std::span<const Answer> answers, Json& record) const {
    double tokens = 0, passes = 0;
    for (const Answer& answer : answers) {
      tokens += static_cast<double>(answer.completion.tokens);
      passes += static_cast<double>(answer.completion.passes);
    }
    if (!arguments_.inference.draft.empty()) record["tokens_per_pass"] = tokens / std::max(passes, 1.0);
  }

  void answer_one() {
    std::array answers{asking(arguments_.prompt.value_or(""))};
    InferenceEngine& engine = start(answers);
    engine.check({.prompt = answers[0].prompt_ids, .tokens = usual_.tokens});
    if (!arguments_.json) write_now(echo_of(answers[0]));
    generate(engine, answers, !arguments_.json);
    if (arguments_.json) {
      speed_.update(record_of(answers[0]));
      return host().give(to_text(speed_) + "\n");
    }
    // End the line before the shell's next prompt. The newline goes to stderr, as stdout holds only the text.
    if (isatty(STDOUT_FILENO) != 0 && isatty(STDERR_FILENO) != 0) status_.say("");
  }

  void answer_all() {
    std::vector<Answer> answers;
    RawRecord record;
    for (const auto reader = read_json(arguments_.prompts); reader->next(record);) {
      try {
        const jinja::Value fields = fields_of(record);
        answers.emplace_back(asking(text_field_of(fields, "prompt"))).seed = count_field_of(fields, "seed");
      } catch (const Error& error) {
        fail("{}, line {}: {}", arguments_.prompts, record.number, error.what());
      }
    }
    require(!answers.empty(), R"({} has no prompts; give it lines like {{"prompt": "Once"}})",
            arguments_.prompts);
    std::set<std::pair<std::string_view, std::optional<int64_t>>> distinct;
    for (const Answer& answer : answers) distinct.emplace(answer.prompt, answer.seed);
    if (distinct.size() < answers.size() && usual_.sampling.temperature > 0)
      status_.note(R"(equal prompts get equal answers, unless each line has its own "seed")");
    generate(start(answers), answers, false);
    if (arguments_.json) {
      for (const Answer& answer : answers) speed_["results"].push_back(record_of(answer));
      add_tokens_per_pass(answers, speed_);
      return host().give(to_text(speed_) + "\n");
    }
    // These lines are records that `train` reads.
    for (const Answer& answer : answers) {
      write_now(to_text(conversation_ ? Json{{"prompt", answer.prompt}, {"completion", text_of(answer)}}
                                      : Json{{"text", answer.prompt + text_of(answer)}}) +
                "\n");
    }
  }

  void converse(Conversation& conversation) {
    InferenceEngine& engine = setup_.start(context());
    while (const std::optional<std::string> question = next_question()) {
      std::array answers{Answer{*question, conversation.ask(*question, room_for_prompt())}};
      if (std::ssize(answers[0].prompt_ids) > context()) {
        status_.note(fmt::format("that message does not fit the context of {}, and is left out",
                                 counted(context(), "token")));
        continue;
      }
      generate(engine, answers, true);
      write_now("\n");
      if (conversation.answer(text_of(answers[0])))
        status_.note("the context is full, so the oldest turns are forgotten");
      ++usual_.sampling.seed;  // or every answer would take the same draws
    }
  }

  const Arguments& arguments_;
  Device device_;
  Status& status_;
  InferenceSetup setup_;
  InferenceRequest usual_{.slides = true};
  std::vector<int32_t> end_tokens_;
  std::optional<Conversation> conversation_;
  int64_t unknown_bytes_ = 0;
  Json speed_;
};

void run(const Arguments& arguments, const World& world) {
  require(!arguments.prompt || arguments.prompts.empty(), "give either --prompt or --prompts");
  require(!arguments.chat || arguments.prompt || !arguments.prompts.empty() || !arguments.json,
          "--json prints one answer, so with --chat it needs --prompt");
  const Device device = choose_hardware(world, arguments.inference.config);
  if (!world.is_first()) return;
  Status status(world);
  Generation(arguments, device, status).run();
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
  Flag seed = config_flag("seed", arguments->inference.config);
  seed.help = "of the draws (default: 1)";
  std::vector flags{
      text_flag("--prompt", "the text to continue, byte for byte, or with --chat the question",
                arguments->prompt),
      flag("--prompts", "FILE",
           "JSON Lines with a prompt, and perhaps a seed, in each; all are decoded together",
           arguments->prompts),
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
      flag("--json", "print the text, its ids and the speed as JSON", arguments->json)};
  arguments->inference.add_to(flags);
  return {"generate", "Continue a text with a model, or chat with it",
          "mantissa generate --model run/model --prompt 'ROMEO:' --tokens 200 --temperature 0.8",
          std::move(flags), [arguments](const World& world) { run(*arguments, world); }};
}

}  // namespace mantissa::cli
