#pragma once

#include <filesystem>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <vector>

namespace mantissa {

// A BPE tokenizer, byte-level or in SentencePiece's style, that gives the same ids as Hugging Face's
// `tokenizers`. The text may hold any bytes. Copies share their tables, and may be used on different threads.
class Tokenizer {
 public:
  struct Tables;

  // The byte tokenizer, which makes each byte a token.
  Tokenizer() = default;
  // Loads a tokenizer.json. A component that is not implemented throws an error that names it.
  explicit Tokenizer(const std::filesystem::path& file);
  explicit Tokenizer(std::shared_ptr<const Tables> tables) : tables_(std::move(tables)) {}
  // Loads the folder's tokenizer.json, or its vocab.json and merges.txt, with the settings and added tokens
  // of the files beside them. Returns the byte tokenizer if there are none.
  static Tokenizer of_folder(const std::filesystem::path& folder);

  // One more than the largest id.
  int64_t size() const;
  // Encodes the text alone, without adding special tokens such as BOS.
  std::vector<int32_t> encode(std::string_view text) const;
  // An id that has no token gives no text.
  std::string decode(std::span<const int32_t> ids) const;
  // The same for tokens that continue a text. It keeps a leading space, which `decode` drops if encoding adds
  // one.
  std::string decode_continuation(std::span<const int32_t> ids) const;
  // The special tokens, such as BOS, that the tokenizer's template puts before a prompt.
  std::vector<int32_t> prompt_prefix() const;
  // Counts the text's bytes that have no token. Some published vocabularies lack a few bytes, and `encode`
  // drops those.
  int64_t unknown_bytes(std::string_view text) const;

  // Null for the byte tokenizer.
  const Tables* tables() const { return tables_.get(); }

 private:
  std::shared_ptr<const Tables> tables_;
};

// Encodes a text that arrives in pieces of any size, giving the same ids as encoding it whole. It encodes up
// to a point where a cut does not change the ids, and buffers the rest.
class TokenStream {
 public:
  TokenStream(Tokenizer tokenizer, std::function<void(std::span<const int32_t>)> sink)
      : tokenizer_(std::move(tokenizer)), sink_(std::move(sink)) {}

  void write(std::string_view text);
  void finish();

 private:
  void emit(size_t length);

  Tokenizer tokenizer_;
  std::function<void(std::span<const int32_t>)> sink_;
  std::string held_;
  size_t searched_ = 0;   // leading bytes of `held_` that were searched without finding a cut
  bool has_cut_ = false;  // whether `held_` continues a text
};

}  // namespace mantissa
