#include "tokenizer/encoder.h"

#include "tokenizer/tables.h"

namespace mantissa {
namespace {

// Longer words seldom come again. Together these bound an encoder's memory to some megabytes.
constexpr size_t kLongestKnownWord = 64, kMostKnownIds = size_t{1} << 18;

}  // namespace

void Encoder::encode(std::string_view text, std::vector<int32_t>& ids, Place place) {
  if (tokenizer_.tables() == nullptr) {
    const auto* bytes = reinterpret_cast<const uint8_t*>(text.data());
    ids.insert(ids.end(), bytes, bytes + text.size());
    return;
  }
  tokenizer_.tables()->in_raw_text.split(
      text, [&](std::string_view part) { normalize(part, place, ids); },
      [&](int32_t id) {
        ids.push_back(id);
        place = Place::inner;
      });
}

// A run of bytes that are not valid UTF-8 becomes a word of its own.
void Encoder::normalize(std::string_view text, Place place, std::vector<int32_t>& ids) {
  const Tokenizer::Tables& tables = *tokenizer_.tables();
  for_each_stretch(text, [&](std::string_view stretch, bool valid) {
    std::string changed;
    if (valid && !tables.preparation.normalizers.empty())
      stretch = changed = tables.preparation.normalize(stretch, place);
    valid ? tables.in_normalized_text.split(
                stretch, [&](std::string_view part) { split(part, place, 0, ids); },
                [&](int32_t id) {
                  ids.push_back(id);
                  place = Place::inner;
                })
          : add_word(stretch, ids);
    place = Place::continued;
  });
}

void Encoder::split(std::string_view text, Place place, size_t stage, std::vector<int32_t>& ids) {
  const Preparation& preparation = tokenizer_.tables()->preparation;
  if (stage == preparation.splitters.size())
    return preparation.is_byte_level ? add_word(text, ids) : cut_at_spaces(text, ids);
  preparation.splitters[stage].split(
      text, place, [&](std::string_view word, Place own) { split(word, own, stage + 1, ids); });
}

// SentencePiece's style often takes a whole text as one word. Cutting it where no merge can cross gives the
// same tokens, from short words that can be remembered.
void Encoder::cut_at_spaces(std::string_view word, std::vector<int32_t>& ids) {
  const Tokenizer::Tables& tables = *tokenizer_.tables();
  const auto& known = tables.alphabet.of_character;
  const bool may_cut = tables.whole_words.empty() && known.contains(first_character(kSpaceMark).code);
  size_t done = 0;
  for (size_t at = 0; may_cut && (at = word.find(kSpaceMark, at + 1)) != std::string_view::npos;) {
    const int32_t before = last_character(word.substr(0, at)).code;
    if (!known.contains(before) || tables.join_a_space.contains(before)) continue;
    add_word(word.substr(done, at - done), ids);
    done = at;
  }
  add_word(word.substr(done), ids);
}

void Encoder::add_word(std::string_view word, std::vector<int32_t>& ids) {
  if (const auto earlier = known_.find(word); earlier != known_.end()) {
    for (uint32_t at = earlier->second.first; at < earlier->second.second; ++at)
      ids.push_back(known_ids_[at]);
    return;
  }
  const Tokenizer::Tables& tables = *tokenizer_.tables();
  std::string owned(word);
  const int64_t first = std::ssize(ids);
  if (const auto whole = tables.whole_words.find(owned); whole != tables.whole_words.end()) {
    ids.push_back(whole->second);
  } else {
    tables.alphabet.spell(word, ids);
    tables.merges.apply(ids, first);
  }
  if (word.size() > kLongestKnownWord) return;
  if (std::max(known_ids_.size(), known_.size()) > kMostKnownIds) {
    known_.clear();
    known_ids_.clear();
  }
  const size_t start = known_ids_.size();
  known_ids_.insert(known_ids_.end(), ids.begin() + first, ids.end());
  known_.emplace(std::move(owned), std::pair(start, known_ids_.size()));
}

}  // namespace mantissa
