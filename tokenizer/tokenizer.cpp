#include "tokenizer/tokenizer.h"

#include <algorithm>

#include "core/files.h"
#include "core/json.h"
#include "core/text.h"
#include "tokenizer/encoder.h"
#include "tokenizer/folder_files.h"
#include "tokenizer/tables.h"

namespace mantissa {

Tokenizer::Tokenizer(const std::filesystem::path& file)
    : Tokenizer(tokenizer_in(read_json_object(file), file)) {}

Tokenizer Tokenizer::of_folder(const std::filesystem::path& folder) {
  const Json config =
      is_taken(folder / "config.json") ? read_python_json_object(folder / "config.json") : Json::object();
  return tokenizer_of(companion_files(folder), config, folder);
}

int64_t Tokenizer::size() const { return tables_ ? std::ssize(tables_->texts) : 256; }

std::vector<int32_t> Tokenizer::encode(std::string_view text) const {
  std::vector<int32_t> ids;
  Encoder(*this).encode(text, ids);
  return ids;
}

std::string Tokenizer::decode(std::span<const int32_t> ids) const {
  const std::string text = decode_continuation(ids);
  return text.substr(tables_ && tables_->strips_first_space && text.starts_with(' ') ? 1 : 0);
}

std::string Tokenizer::decode_continuation(std::span<const int32_t> ids) const {
  std::string text;
  for (const int32_t id : ids) {
    if (id >= 0 && id < size()) text += tables_ ? tables_->texts[id] : std::string(1, static_cast<char>(id));
  }
  return text;
}

std::vector<int32_t> Tokenizer::prompt_prefix() const {
  return tables_ ? tables_->prompt_prefix : std::vector<int32_t>();
}

int64_t Tokenizer::unknown_bytes(std::string_view text) const {
  if (!tables_) return 0;
  const Alphabet& alphabet = tables_->alphabet;
  if (alphabet.unknown != Alphabet::kNone || std::ranges::count(alphabet.of_byte, Alphabet::kNone) == 0)
    return 0;
  std::vector<int32_t> ids;
  return alphabet.spell(alphabet.has_characters ? replaced(text, " ", kSpaceMark) : std::string(text), ids);
}

}  // namespace mantissa
