#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "tokenizer/folder_files.h"

namespace mantissa {

// The folder's chat templates by name. The usual one is called "default".
std::map<std::string, std::string> chat_templates_in(const CompanionFiles& files);

// All that decides how a model's text becomes tokens. By default, each byte is a token.
struct TextFormat {
  TextFormat() = default;
  // `start` and `ends` are the tokens that the model's config names.
  TextFormat(Tokenizer own, const CompanionFiles& files, std::optional<int32_t> start,
             std::vector<int32_t> ends);

  // What follows each document: the end token, or a newline if there is none.
  std::vector<int32_t> document_end() const;

  Tokenizer tokenizer{};
  std::map<std::string, std::string> special_tokens{};  // by the names that templates use, such as bos_token
  std::map<std::string, std::string> chat_templates{};
  std::optional<int32_t> start_token{};
  std::vector<int32_t> end_tokens{};  // the tokenizer's own comes first
  uint64_t checksum = 0;              // of all that these came from
};

}  // namespace mantissa
