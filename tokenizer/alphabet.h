#pragma once

#include <array>
#include <cstdint>
#include <string_view>
#include <unordered_map>
#include <vector>

namespace mantissa {

// The tokens that BPE starts from: one for each byte of a word or, in SentencePiece's style, for each
// character.
struct Alphabet {
  static constexpr int32_t kNone = -1;

  Alphabet() { of_byte.fill(kNone); }

  // Appends the word's tokens to `ids`, and returns the number of bytes that it dropped for lack of one.
  int64_t spell(std::string_view word, std::vector<int32_t>& ids) const;

  // In SentencePiece's style these are the tokens <0x00> to <0xFF>, for a character that has no token of its
  // own.
  std::array<int32_t, 256> of_byte{};
  bool has_characters = false;
  std::unordered_map<int32_t, int32_t> of_character;  // by code point
  int32_t unknown = kNone;
  bool fuses_unknown = false;  // whether a run of unknown characters is one token
};

}  // namespace mantissa
