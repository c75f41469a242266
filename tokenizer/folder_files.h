#pragma once
// The small files of a model folder, and the tokenizer that `transformers` makes of them.

#include <map>
#include <nlohmann/json_fwd.hpp>
#include <string>

#include "tokenizer/tokenizer.h"

namespace mantissa {

constexpr const char* kChatTemplateFile = "chat_template.jinja";
constexpr const char* kNamedTemplatesFolder = "additional_chat_templates";
constexpr const char* kTokenizerConfigFile = "tokenizer_config.json";

// The contents of the tokenizer's files, the chat templates and generation_config.json, by their paths in the
// folder.
using CompanionFiles = std::map<std::string, std::string>;

CompanionFiles companion_files(const std::filesystem::path& folder);
bool is_companion_file(const std::filesystem::path& name);

// The JSON object in one of the files, which is empty if that file is absent.
nlohmann::json settings_in(const CompanionFiles& files, const char* name);

// Whether there is a tokenizer.json, or a vocab.json with a merges.txt.
bool has_vocabulary(const CompanionFiles& files);

// The texts of the special tokens, by names such as bos_token.
std::map<std::string, std::string> special_tokens_in(const CompanionFiles& files);

// `config` holds at least config.json's model_type and tokenizer_class, if it has them. Messages name
// `folder`.
Tokenizer tokenizer_of(const CompanionFiles& files, const nlohmann::json& config,
                       const std::filesystem::path& folder);

// The tokenizer that a tokenizer.json alone describes.
Tokenizer tokenizer_in(nlohmann::json file, const std::filesystem::path& origin);

}  // namespace mantissa
