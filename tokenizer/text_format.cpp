#include "tokenizer/text_format.h"

#include <fmt/ranges.h>

#include "core/check.h"
#include "core/checksum.h"
#include "core/json.h"
#include "core/text.h"
#include "tokenizer/encoder.h"
#include "tokenizer/tables.h"

namespace mantissa {

std::map<std::string, std::string> chat_templates_in(const CompanionFiles& files) {
  std::map<std::string, std::string> templates;
  for (const auto& [name, text] : files) {
    const std::filesystem::path path = name;
    if (path == kChatTemplateFile || path.parent_path() == kNamedTemplatesFolder)
      templates[path == kChatTemplateFile ? "default" : path.stem()] = without_bom(text);
  }
  if (!templates.empty()) return templates;
  Json stored = settings_in(files, kTokenizerConfigFile).value("chat_template", Json());
  if (stored.is_null()) stored = settings_in(files, "chat_template.json").value("chat_template", Json());
  if (stored.is_string()) return {{"default", stored}};
  for (const Json& entry : stored) {
    require(entry.contains("name") && entry["name"].is_string() && entry.contains("template") &&
                entry["template"].is_string(),
            "{}: chat_template must be a string, or a list of objects with a name and a template",
            kTokenizerConfigFile);
    templates[entry["name"]] = entry["template"];
  }
  return templates;
}

TextFormat::TextFormat(Tokenizer own, const CompanionFiles& files, std::optional<int32_t> start,
                       std::vector<int32_t> ends)
    : tokenizer(std::move(own)), chat_templates(chat_templates_in(files)) {
  Checksum all;
  for (const auto& [name, text] : files) all.add(fmt::format("{} {:x} ", name, Checksum::of(text)));
  all.add(fmt::format("{} {}", start.value_or(-1), fmt::join(ends, " ")));
  checksum = all.value();
  // Without a tokenizer the ids are bytes, and any tokens in the config are only `transformers`' defaults.
  if (tokenizer.tables() == nullptr) return;

  special_tokens = special_tokens_in(files);
  const auto named = [&](const char* name) -> std::optional<int32_t> {
    if (!special_tokens.contains(name)) return {};
    return tokenizer.tables()->added_token(special_tokens.at(name));
  };
  start_token = start ? start : named("bos_token");
  end_tokens = std::move(ends);
  if (const std::optional<int32_t> end = named("eos_token")) {
    std::erase(end_tokens, *end);
    end_tokens.insert(end_tokens.begin(), *end);
  }
  // A tokenizer.json on its own names no end token, but these spellings leave no doubt.
  for (const char* text : {"<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>"}) {
    if (const auto end = tokenizer.tables()->added_token(text); end && end_tokens.empty())
      end_tokens = {*end};
  }
  // Where the files are silent, `transformers` takes these from the tokenizer's class.
  if (start_token) special_tokens.try_emplace("bos_token", tokenizer.decode({&*start_token, 1}));
  if (!end_tokens.empty()) special_tokens.try_emplace("eos_token", tokenizer.decode({end_tokens.data(), 1}));
}

std::vector<int32_t> TextFormat::document_end() const {
  if (!end_tokens.empty()) return {end_tokens[0]};
  std::vector<int32_t> newline;
  Encoder(tokenizer).encode("\n", newline, Place::continued);
  return newline;
}

}  // namespace mantissa
