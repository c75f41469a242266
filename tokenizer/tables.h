#pragma once

#include <unordered_set>

#include "tokenizer/added_tokens.h"
#include "tokenizer/alphabet.h"
#include "tokenizer/merges.h"
#include "tokenizer/preparation.h"
#include "tokenizer/tokenizer.h"

namespace mantissa {

// The contents of a tokenizer.json, in the order in which encoding uses them.
struct Tokenizer::Tables {
  static constexpr int64_t kMaxTokens = int64_t{1} << 24;

  explicit Tables(nlohmann::json file);

  std::optional<int32_t> added_token(std::string_view content) const;

  AddedTokens in_raw_text;
  Preparation preparation;
  AddedTokens in_normalized_text;
  std::unordered_map<std::string, int32_t> whole_words;  // words that map straight to an id, without merges
  Alphabet alphabet;
  Merges merges;
  // The characters that some merge joins to a following space mark. After any other, a word may be cut at
  // that mark.
  std::unordered_set<int32_t> join_a_space;

  std::vector<std::string> spellings;   // each token as the file spells it, indexed by id
  std::vector<std::string> texts;       // each token's bytes
  std::map<int32_t, AddedToken> added;  // by id
  bool strips_first_space = false;      // in decoding
  std::vector<int32_t> prompt_prefix, prompt_suffix;
};

}  // namespace mantissa
