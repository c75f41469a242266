#include <algorithm>
#include <array>

#include "tokenizer/encoder.h"

namespace mantissa {
namespace {

constexpr size_t kPiece = size_t{1} << 20;
// This many bytes on each side of a candidate cut are encoded to test it.
constexpr size_t kMargin = 1024;
constexpr int kTries = 32;

bool is_blank(char byte) { return byte == ' ' || (byte >= '\t' && byte <= '\r'); }

// The commas and full stops of ASCII, Chinese and Japanese.
bool starts_punctuation(std::string_view text) {
  return std::ranges::any_of(std::array{",", ".", "\u3001", "\u3002", "\uFF0C"},
                             [&](const char* mark) { return text.starts_with(mark); });
}

// Whether `at` is a candidate cut. Tokenizers usually start a word at the last blank before it, right after a
// line ends, or at punctuation. `cuts_cleanly` then checks that this tokenizer does. It cannot judge a cut in
// a run of blanks or marks that is longer than its margin, so a candidate is never far into such a run.
bool can_cut(std::string_view text, size_t at) {
  constexpr size_t kLongestRun = 8;
  const std::string_view before = text.substr(at - kLongestRun, kLongestRun);
  if (is_blank(text[at + 1]) || std::ranges::all_of(before, is_blank)) return false;
  if (is_blank(text[at]) || before.ends_with('\n')) return true;
  return starts_punctuation(text.substr(at)) && !starts_punctuation(text.substr(at - 1)) &&
         !starts_punctuation(text.substr(at - 3));
}

bool cuts_cleanly(const Tokenizer& tokenizer, std::string_view text, size_t at) {
  std::vector<int32_t> apart = tokenizer.encode(text.substr(at - kMargin, kMargin));
  Encoder(tokenizer).encode(text.substr(at, kMargin), apart, Place::continued);
  return apart == tokenizer.encode(text.substr(at - kMargin, 2 * kMargin));
}

}  // namespace

size_t last_clean_cut(const Tokenizer& tokenizer, std::string_view text, size_t& searched) {
  if (tokenizer.tables() == nullptr) return text.size();
  if (text.size() < kMargin) return 0;
  int tries = 0;
  for (size_t at = text.size() - kMargin; at > std::max(searched, kMargin) && tries < kTries; --at) {
    if (!can_cut(text, at)) continue;
    if (cuts_cleanly(tokenizer, text, at)) return at;
    ++tries;
  }
  searched = text.size() - kMargin;
  return 0;
}

void TokenStream::write(std::string_view text) {
  held_ += text;
  if (held_.size() < searched_ + kPiece) return;
  if (const size_t cut = last_clean_cut(tokenizer_, held_, searched_); cut > 0) emit(cut);
}

void TokenStream::finish() { emit(held_.size()); }

void TokenStream::emit(size_t length) {
  std::vector<int32_t> ids;
  Encoder(tokenizer_)
      .encode(std::string_view(held_).substr(0, length), ids, has_cut_ ? Place::continued : Place::start);
  has_cut_ = length < held_.size();
  sink_(ids);
  held_.erase(0, length);
  searched_ = 0;
}

}  // namespace mantissa
