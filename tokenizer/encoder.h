#pragma once

#include <string>
#include <unordered_map>
#include <vector>

#include "tokenizer/preparation.h"
#include "tokenizer/tokenizer.h"

namespace mantissa {

// Encodes one text after another on one thread. It remembers the tokens of the words that it has met, which
// saves most of the merging.
class Encoder {
 public:
  explicit Encoder(Tokenizer tokenizer) : tokenizer_(std::move(tokenizer)) {}

  // Takes the text through added tokens, normalisation, splitting and merges, and appends its ids.
  void encode(std::string_view text, std::vector<int32_t>& ids, Place place = Place::start);

 private:
  struct Hash : std::hash<std::string_view> {
    using is_transparent = void;  // NOLINT(readability-identifier-naming)
  };

  void normalize(std::string_view text, Place place, std::vector<int32_t>& ids);
  void split(std::string_view text, Place place, size_t stage, std::vector<int32_t>& ids);
  void cut_at_spaces(std::string_view word, std::vector<int32_t>& ids);
  void add_word(std::string_view word, std::vector<int32_t>& ids);

  Tokenizer tokenizer_;
  // Each word that is remembered, with the range of `known_ids_` that holds its tokens.
  std::unordered_map<std::string, std::pair<uint32_t, uint32_t>, Hash, std::equal_to<>> known_;
  std::vector<int32_t> known_ids_;
};

// Finds the last place where `text` can be cut without changing its ids, provided that the rest is encoded as
// `Place::continued`, or returns 0. The first `searched` bytes are known to have none, and that number is
// advanced if no place is found.
size_t last_clean_cut(const Tokenizer& tokenizer, std::string_view text, size_t& searched);

}  // namespace mantissa
