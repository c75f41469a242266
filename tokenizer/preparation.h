#pragma once
// The steps before BPE's merges: normalisers change the text, and pre-tokenizers split it into words.

#include <nlohmann/json_fwd.hpp>
#include <string>
#include <vector>

#include "tokenizer/pattern.h"
#include "tokenizer/unicode.h"

namespace mantissa {

constexpr const char* kGpt2Words =
    R"('s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+)";
// How SentencePiece spells a space.
constexpr const char* kSpaceMark = "\u2581";

// The pattern of Llama 3 and Qwen2, which differ only in how many digits form one word.
std::string words_with_digits(std::string_view digits);

// Where a piece of text stands, which decides whether a space goes before it.
enum class Place : uint8_t {
  start,      // of the whole text
  inner,      // after an added token or a split
  continued,  // after a cut that only we made, so that nothing is prepended
};

// One normaliser: a normal form, a replacement for each match of a pattern, or else a prefix.
struct Normalizer {
  std::string apply(std::string_view text, Place place) const;

  std::optional<NormalForm> form{};
  std::optional<Pattern> pattern{};
  std::string content{};
};

// One pre-tokenizer stage. It spells the spaces as `space`, may prepend one, and splits at a pattern's
// matches.
struct WordSplitter {
  // What becomes of a match, in the words of `tokenizers`.
  enum class Behavior : uint8_t { isolated, removed, merged_with_previous, merged_with_next, contiguous };
  enum class Prepend : uint8_t { never, first, always };

  void split(std::string_view text, Place place, FunctionRef<void(std::string_view, Place)> visit) const;

  // Whether the words are simply the matches and the text between them. That also holds if the pattern is
  // inverted and the rest removed, for the usual patterns, which leave no rest.
  bool isolates() const {
    return behavior == Behavior::isolated || (behavior == Behavior::removed && inverts);
  }

  std::string expression;
  std::optional<Pattern> pattern{};
  Behavior behavior = Behavior::isolated;
  bool inverts = false;  // the text between the matches counts as the matches
  std::string space = " ";
  Prepend prepend = Prepend::never;  // a text that starts with a space gets no other
};

struct Preparation {
  // Reads the normalizer and the pre_tokenizer of a tokenizer.json.
  explicit Preparation(const nlohmann::json& file);

  std::string normalize(std::string_view text, Place place) const;

  std::vector<Normalizer> normalizers;
  std::vector<WordSplitter> splitters;
  bool is_byte_level = false;  // otherwise BPE starts from characters, as SentencePiece's does
};

}  // namespace mantissa
