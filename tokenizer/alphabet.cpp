#include "tokenizer/alphabet.h"

#include <algorithm>
#include <utility>

#include "tokenizer/unicode.h"

namespace mantissa {

int64_t Alphabet::spell(std::string_view word, std::vector<int32_t>& ids) const {
  const auto id_of = [&](char byte) { return of_byte[static_cast<uint8_t>(byte)]; };
  int64_t dropped = 0;
  // `tokenizers` holds an unknown token back until the next known character, even past byte tokens.
  bool owes_unknown = false;
  for (Character next; !word.empty(); word.remove_prefix(next.bytes)) {
    next = has_characters ? first_character(word) : Character{-1, 1};
    const std::string_view bytes = word.substr(0, next.bytes);
    if (const auto known = of_character.find(next.code); known != of_character.end()) {
      if (std::exchange(owes_unknown, false)) ids.push_back(unknown);
      ids.push_back(known->second);
    } else if (std::ranges::count(bytes, kNone, id_of) == 0) {
      for (const char byte : bytes) ids.push_back(id_of(byte));
    } else if (unknown == kNone) {
      dropped += std::ssize(bytes);
    } else if (std::exchange(owes_unknown, true) && !fuses_unknown) {
      ids.push_back(unknown);
    }
  }
  if (owes_unknown) ids.push_back(unknown);
  return dropped;
}

}  // namespace mantissa
