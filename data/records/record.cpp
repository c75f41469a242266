#include "data/records/record.h"

#include <algorithm>
#include <array>

#include "chat/jinja/strings.h"
#include "core/named_table.h"
#include "tokenizer/unicode.h"

namespace mantissa {
namespace {

using jinja::Value;

constexpr std::array kKnownFields{"text",  "messages", "conversations", "prompt", "completion", "instruction",
                                  "input", "output",   "history",       "system", "tools"};
// The names that ShareGPT and Gemini give the roles.
constexpr auto kRoles = std::to_array<Named<const char*>>({{"human", "user"},
                                                           {"gpt", "assistant"},
                                                           {"chatgpt", "assistant"},
                                                           {"bot", "assistant"},
                                                           {"model", "assistant"},
                                                           {"observation", "tool"}});

// Letter case counts only if several fields differ in nothing else.
Value field(const Value& fields, std::string_view name) {
  for (const bool is_exact : {true, false}) {
    Value found;
    for (const auto& [key, value] : fields.entries()) {
      if (key.string().size() != name.size() ||
          (is_exact ? key.string() != name : lower_case(key.string()) != lower_case(name)))
        continue;
      require(!found.is_defined(), "two fields are called '{}'", name);
      found = value;
    }
    if (found.is_defined()) return found;
  }
  return {};
}

// A table has no null, so an empty cell stands for one.
bool is_empty(const Value& value) {
  return value.is_absent() || (value.is_string() && value.string().empty());
}

// A table's cell can hold a list or an object only as JSON.
Value parsed(const Value& value, std::string_view name) {
  if (!value.is_string() || jinja::stripped(value.string(), jinja::Sides::left).find_first_of("[{") != 0)
    return value;
  try {
    return jinja::from_json(value.string());
  } catch (const Error& error) {
    // pandas and datasets write a list into a CSV file as Python prints it.
    fail("in the field '{}', {}{}", name, error.what(),
         value.string().starts_with("[{'") ? "; save such lists with to_json or to_parquet, not to_csv" : "");
  }
}

// A prompt or a completion is a list of messages, or that list as JSON, or else text, which may be other
// JSON.
Value messages_or_text(const Value& value) {
  try {
    const Value list = parsed(value, "");
    return list.is_list() && list.is_true() && list.list()[0].find("role").is_string() ? list : value;
  } catch (const Error&) {
    return value;
  }
}

jinja::List as_list(const Value& value, std::string_view name) {
  const Value all = parsed(value, name);
  if (!all.is_list() && !all.is_dict()) fail("the field '{}' holds {}, not a list", name, all.describe());
  return all.is_list() ? all.list() : jinja::List{all};
}

const std::string& text_in(const Value& value, std::string_view name) {
  if (!value.is_string())
    fail("the field '{}' holds {}, not text{}", name, value.describe(),
         value.find("0").is_defined() ? "; give pandas' to_json orient='records'" : "");
  return value.string();
}

std::string text_of_parts(const jinja::List& parts) {
  std::string text;
  for (const Value& part : parts) {
    const Value own = part.is_string() ? part : part.find("text");
    require(own.is_string(), "a message has a part that is not text");
    text += own.string();
  }
  return text;
}

// ShareGPT has the assistant's calls of tools as JSON, in a turn of their own.
Value calls_in(const Value& content) {
  jinja::List calls = as_list(content, "value");
  for (Value& call : calls) call = jinja::Entries{{"type", "function"}, {"function", call}};
  return jinja::Entries{{"role", "assistant"}, {"content", ""}, {"tool_calls", calls}};
}

// Gives the message a `role` and a `content`, and keeps its other keys for the template.
Value message_of(const Value& stored, size_t number) {
  if (!stored.is_dict()) fail("message {} is {}, not an object", number, stored.describe());
  const auto either = [&](const char* name, const char* other) {
    return field(stored, field(stored, name).is_defined() ? name : other);
  };
  const Value role = either("role", "from"), content = either("content", "value");
  if (!role.is_string()) fail("message {} has no role; {}", number, describe_fields(stored));
  if (!content.is_string() && !content.is_list() &&
      !(content.is_absent() && stored.find("tool_calls").is_true()))
    fail("message {} has no text as its content; {}", number, describe_fields(stored));
  jinja::Entries entries = stored.entries();
  const std::string name = lower_case(jinja::stripped(role.string(), jinja::Sides::both));
  if (name == "function_call") return calls_in(content);
  const auto* renamed = find_named(kRoles, name);
  jinja::set_entry(entries, "role", renamed != nullptr ? renamed->value : name);
  if (!content.is_absent())
    jinja::set_entry(entries, "content", content.is_list() ? text_of_parts(content.list()) : content);
  return entries;
}

void add_messages(const Value& messages, Chat& chat) {
  for (const Value& message : messages.list())
    chat.messages.push_back(message_of(message, chat.messages.size() + 1));
}

bool has_both(const Value& fields, const char* question, const char* answer) {
  return !field(fields, question).is_absent() && !is_empty(field(fields, answer));
}

std::optional<Chat> chat_in(const Value& fields) {
  Chat chat;
  const auto add = [&](const char* role, const char* name) {
    const Value value = messages_or_text(field(fields, name));
    value.is_list() ? add_messages(value, chat) : chat.add(role, text_in(value, name));
  };
  const char* const list = is_empty(field(fields, "messages")) ? "conversations" : "messages";
  const Value messages = parsed(field(fields, list), list);
  if (messages.is_list()) {
    add_messages(messages, chat);
  } else if (has_both(fields, "prompt", "completion")) {
    add("user", "prompt");
    chat.first_target = chat.messages.size();
    add("assistant", "completion");
  } else if (has_both(fields, "instruction", "output") && is_empty(field(fields, "text"))) {
    const Value input = field(fields, "input"), history = field(fields, "history");
    for (const Value& pair : history.is_true() ? as_list(history, "history") : jinja::List()) {
      require(pair.is_list() && pair.list().size() == 2,
              "the field 'history' must hold pairs of a question and an answer");
      chat.add("user", text_in(pair.list()[0], "history"));
      chat.add("assistant", text_in(pair.list()[1], "history"));
    }
    chat.add("user", text_in(field(fields, "instruction"), "instruction") +
                         (input.is_true() ? "\n\n" + text_in(input, "input") : ""));
    add("assistant", "output");
  } else {
    return {};
  }
  require(chat.messages.size() <= Chat::kMaxMessages, "the chat has more than the limit of {} messages",
          Chat::kMaxMessages);
  const Value system = field(fields, "system"), tools = field(fields, "tools");
  if (system.is_string() && system.is_true() && !chat.messages.empty() &&
      chat.messages[0].find("role") != Value("system")) {
    chat.add("system", system.string());
    std::rotate(chat.messages.begin(), chat.messages.end() - 1, chat.messages.end());
    ++chat.first_target;
  }
  if (const jinja::List all = tools.is_true() ? as_list(tools, "tools") : jinja::List(); !all.empty())
    chat.tools = all;
  return chat;
}

}  // namespace

std::unique_ptr<RecordReader> open_records(const DataFile& file, const std::string& text_field) {
  if (file.kind == DataFile::Kind::json) return read_json(file.path);
  if (file.kind != DataFile::Kind::parquet) return read_table(file.path, file.kind == DataFile::Kind::tsv);
  return read_parquet(file.path, [&](const std::string& name) {
    return text_field.empty() ? std::ranges::count(kKnownFields, lower_case(name)) > 0
                              : lower_case(name) == lower_case(text_field);
  });
}

Value fields_of(const RawRecord& record) {
  if (!record.columns) return jinja::from_json(record.json);
  jinja::Entries entries;
  for (size_t column = 0; const auto& [kind, content] : record.cells) {
    const std::string& name = (*record.columns)[column++];
    for_each_stretch(content, [&](std::string_view /*stretch*/, bool valid) {
      require(valid, "a cell is not UTF-8; save the file as that");
    });
    entries.emplace_back(name, kind == Cell::Kind::text   ? Value(content)
                               : kind == Cell::Kind::json ? jinja::from_json(content)
                                                          : nullptr);
  }
  return entries;
}

bool has_known_field(const Value& fields) {
  const auto has = [&](const char* name) { return field(fields, name).is_defined(); };
  return has("text") || has("messages") || has("conversations") || (has("prompt") && has("completion")) ||
         (has("instruction") && has("output"));
}

std::string describe_fields(const Value& fields) {
  std::string names;
  for (const auto& entry : fields.entries())
    names.append(names.empty() ? "" : ", ").append(jinja::to_json(entry.first));
  return names.empty() ? "it has no fields" : fmt::format("its fields are {:.600}", names);
}

std::string text_field_of(const Value& fields, std::string_view name) {
  const Value value = field(fields, name);
  if (!value.is_defined()) fail("there is no field '{}'; {}", name, describe_fields(fields));
  return text_in(value, name);
}

std::optional<int64_t> count_field_of(const Value& fields, std::string_view name) {
  const Value value = field(fields, name);
  if (value.is_absent()) return {};
  require(value.kind() == Value::Kind::integer && value.integer() >= 0,
          "the field '{}' must be a whole number from 0 on", name);
  return value.integer();
}

Content content_of(const Value& fields, const std::string& text_field) {
  if (std::optional<Chat> chat = text_field.empty() ? chat_in(fields) : std::nullopt) {
    if (chat->messages.empty()) return Value(nullptr);
    return std::move(*chat);
  }
  const std::string name = text_field.empty() ? "text" : text_field;
  Value text = field(fields, name);
  if (!text.is_absent()) text_in(text, name);
  if (text.is_defined()) return text;
  if (!text_field.empty() || !has_known_field(fields))
    fail(
        "there is no field '{}'{}; {}. `text_field` names the field of a document, and a question and its "
        "answer must be called prompt and completion",
        name, text_field.empty() ? ", and no chat" : "", describe_fields(fields));
  for (const char* list : {"messages", "conversations"}) {
    if (const Value value = field(fields, list); !is_empty(value))
      fail("the field '{}' holds {}, not a list", list, value.describe());
  }
  return Value(nullptr);
}

}  // namespace mantissa
