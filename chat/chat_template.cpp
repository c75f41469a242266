#include "chat/chat_template.h"

#include <algorithm>

#include "chat/jinja/strings.h"
#include "core/check.h"
#include "tokenizer/tables.h"

namespace mantissa {
namespace {

// Ends an answer where there is no end token. It is ASCII's "end of transmission", which text never holds.
constexpr const char* kEndOfAnswer = "\x04";

// Some templates print today's date. Training always takes this one, Llama 3's own default, so that a run's
// tokens do not depend on the day on which it starts or resumes.
constexpr std::tm kTrainingDay{.tm_mday = 26, .tm_mon = 6, .tm_year = 124, .tm_wday = 5, .tm_yday = 207};

template <class Sequence>
size_t shared_length(const Sequence& a, const Sequence& b) {
  return std::ranges::mismatch(a, b).in1 - a.begin();
}

std::vector<int32_t> ids_of(std::string_view text, Encoder& encoder) {
  std::vector<int32_t> ids;
  encoder.encode(text, ids);
  return ids;
}

MarkedTokens unmarked(std::string_view text, Encoder& encoder, bool all_are_targets = false) {
  MarkedTokens tokens{ids_of(text, encoder), {}};
  tokens.is_target.resize(tokens.ids.size(), all_are_targets ? 1 : 0);
  return tokens;
}

bool is_added(const Tokenizer& tokenizer, int32_t id) {
  return tokenizer.tables() != nullptr && tokenizer.tables()->added.contains(id);
}

bool is_blank(const Tokenizer& tokenizer, int32_t id) {
  return jinja::stripped(tokenizer.decode({&id, 1}), jinja::Sides::both).empty();
}

}  // namespace

void Chat::add(std::string_view role, std::string_view content) {
  messages.emplace_back(jinja::Entries{{"role", role}, {"content", content}});
}

std::string ChatTemplate::plain_source(const TextFormat& format) {
  const auto literal = [&](std::span<const int32_t> ids, const char* otherwise) {
    return jinja::to_json(ids.empty() ? otherwise : format.tokenizer.decode(ids));
  };
  return "{{- " + literal(format.tokenizer.prompt_prefix(), "") + R"( }}
{%- for message in messages %}
  {{- (message.role | capitalize) + ':\n' + (message.content or '') }}
  {%- if message.role == 'assistant' %}{{ )" +
         literal(std::span(format.end_tokens).first(format.end_tokens.empty() ? 0 : 1), kEndOfAnswer) +
         R"( }}{% endif %}
  {{- '\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ 'Assistant:\n' }}{% endif %}
)";
}

ChatTemplate::ChatTemplate(const TextFormat& format)
    : tokenizer_(format.tokenizer), end_tokens_(format.end_tokens) {
  std::map<std::string, std::string> sources = format.chat_templates;
  if (sources.empty()) sources["default"] = plain_source(format);
  require(sources.contains("default"), "the model has chat templates, but none that is called default");
  default_source_ = sources.at("default");
  for (const char* name : {"default", "tool_use"}) {
    try {
      if (sources.contains(name)) templates_.emplace(name, jinja::Template(sources.at(name)));
    } catch (const Error& error) {
      fail("the chat template, {}", error.what());
    }
  }
  for (const auto& [name, text] : format.special_tokens) special_tokens_.emplace_back(name, text);
  if (const auto last = token_after_an_answer(true); last && std::ranges::count(end_tokens_, *last) == 0)
    end_tokens_.push_back(*last);
  turn_ends_ = end_tokens_;
  if (const auto earlier = token_after_an_answer(false)) turn_ends_.push_back(*earlier);
}

bool ChatTemplate::names_role(std::string_view role) const {
  return std::ranges::any_of(std::array{'"', '\''}, [&](char quote) {
    return default_source_.find(fmt::format("{0}{1}{0}", quote, role)) != std::string::npos;
  });
}

// A base model's config often lacks the token that ends a turn, so see which special token the template puts
// after an answer.
std::optional<int32_t> ChatTemplate::token_after_an_answer(bool is_last) const {
  constexpr std::string_view kAnswer = "A sample answer";
  Chat chat;
  chat.add("user", "A question");
  chat.add("assistant", kAnswer);
  if (!is_last) chat.add("user", "Another question");
  std::string text;
  try {
    text = render(chat, chat.messages.size(), false, kTrainingDay);
  } catch (const Error&) {
    return {};  // the template may still take the user's chats, and says why if it does not
  }
  const size_t answer = text.rfind(kAnswer);
  if (answer == std::string::npos) return {};
  for (const int32_t id : tokenizer_.encode(std::string_view(text).substr(answer + kAnswer.size()))) {
    if (is_blank(tokenizer_, id)) continue;
    return is_added(tokenizer_, id) || tokenizer_.decode({&id, 1}) == kEndOfAnswer ? std::optional(id)
                                                                                   : std::nullopt;
  }
  return {};
}

std::string ChatTemplate::render(const Chat& chat, size_t messages, bool prompts, const std::tm& now) const {
  const bool uses_tools = !chat.tools.is_absent() && templates_.contains("tool_use");
  jinja::Entries variables = special_tokens_;
  variables.emplace_back(
      "messages", jinja::List(chat.messages.begin(), chat.messages.begin() + static_cast<int64_t>(messages)));
  variables.emplace_back("tools", chat.tools);
  variables.emplace_back("documents", nullptr);
  variables.emplace_back("add_generation_prompt", prompts);
  try {
    return templates_.at(uses_tools ? "tool_use" : "default").render(variables, now);
  } catch (const Error& error) {
    fail("the chat template, {}", error.what());
  }
}

std::string ChatTemplate::prompt(const Chat& chat) const {
  const std::time_t now = std::time(nullptr);
  std::tm parts{};
  localtime_r(&now, &parts);
  return prompt(chat, parts);
}

std::string ChatTemplate::prompt(const Chat& chat, const std::tm& now) const {
  return render(chat, chat.messages.size(), true, now);
}

std::vector<MarkedTokens> ChatTemplate::samples(const Chat& chat, bool all_are_targets,
                                                Encoder& encoder) const {
  const std::string whole = render(chat, chat.messages.size(), false, kTrainingDay);
  std::vector<MarkedTokens> samples{unmarked(whole, encoder, all_are_targets)};
  // An answer that opens the chat has no prompt, and so is no target.
  for (size_t at = std::max<size_t>(chat.first_target, 1); !all_are_targets && at < chat.messages.size();
       ++at) {
    // OpenAI's files give an answer that is not to be learnt a weight of 0.
    if (chat.messages[at].find("role") != jinja::Value("assistant") ||
        chat.messages[at].find("weight") == jinja::Value(int64_t{0}))
      continue;
    const std::string prompt = render(chat, at, true, kTrainingDay);
    // A generation prompt may end in text that finished turns lack, such as an opening <think>. Only the
    // messages before it must be there.
    const auto leads_to = [&](const std::string& text) {
      return text.starts_with(prompt) ||
             shared_length(text, prompt) >= shared_length(render(chat, at, false, kTrainingDay), prompt);
    };
    if (leads_to(whole)) {
      const size_t limit =
          at + 1 < chat.messages.size() ? start_of_content(chat, at + 1, whole) : whole.size();
      mark_answer(chat, at, whole, shared_length(whole, prompt), limit, encoder, samples[0]);
      continue;
    }
    const std::string alone = render(chat, at + 1, false, kTrainingDay);
    // If even the answer itself changes its prompt, it is put after the prompt that generation would use.
    const std::string answer = jinja::to_string(chat.messages[at].find("content"));
    const size_t start = leads_to(alone) ? shared_length(alone, prompt)
                                         : alone.rfind(jinja::stripped(answer, jinja::Sides::both));
    require(start < alone.size(),
            "the chat template does not show where message {} starts; try `loss_on` all", at + 1);
    const std::string text = leads_to(alone) ? alone : prompt + alone.substr(start);
    mark_answer(chat, at, text, shared_length(text, prompt), text.size(), encoder,
                samples.emplace_back(unmarked(text, encoder)));
  }
  if (samples.size() > 1 && std::ranges::count(samples[0].is_target, 1) == 0) samples.erase(samples.begin());
  return samples;
}

// Finds where a message's content starts in the whole chat's text, by changing that content. Returns 0 if
// the template does not show it.
size_t ChatTemplate::start_of_content(Chat chat, size_t message, const std::string& whole) const {
  jinja::Entries entries = chat.messages[message].entries();
  jinja::set_entry(entries, "content", "\x02" + jinja::to_string(chat.messages[message].find("content")));
  chat.messages[message] = std::move(entries);
  try {
    const size_t same = shared_length(whole, render(chat, chat.messages.size(), false, kTrainingDay));
    return same < whole.size() ? same : 0;
  } catch (const Error&) {
    return 0;
  }
}

// Marks the tokens of `text` from its byte `start` through the last one before the byte `limit` that ends a
// turn. An earlier one may be quoted, or end the answer's reasoning. A token that joins the prompt's end with
// the answer's start is a target.
void ChatTemplate::mark_answer(const Chat& chat, size_t answer, std::string_view text, size_t start,
                               size_t limit, Encoder& encoder, MarkedTokens& sample) const {
  const std::vector<int32_t>& ids = sample.ids;
  const auto token_at = [&](size_t byte) {
    return byte == text.size() ? ids.size() : shared_length(ids, ids_of(text.substr(0, byte), encoder));
  };
  const auto follows_an_end = [&](size_t at) { return std::ranges::count(turn_ends_, ids[at - 1]) > 0; };
  const size_t first = token_at(start);
  size_t end = std::max(first, token_at(limit));
  while (end > first && !follows_an_end(end)) --end;
  if (end == first) {
    const std::string through_answer = render(chat, answer + 1, false, kTrainingDay);
    end = std::max(first, token_at(shared_length(text, std::string_view(through_answer))));
  } else if (end > first + 2 && is_blank(tokenizer_, ids[end - 2]) && follows_an_end(end - 2)) {
    end -= 2;  // the turn had ended, and this token ends the whole text
  }
  std::fill_n(sample.is_target.begin() + static_cast<int64_t>(first), end - first, 1);
}

}  // namespace mantissa
