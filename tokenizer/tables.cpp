#include "tokenizer/tables.h"
#include "core/check.h"
#include "core/text.h"
#include "tokenizer/components.h"

namespace mantissa {
namespace {

using Tables = Tokenizer::Tables;

// Turns a token's spelling into its bytes, as the file's decoder does.
class Decoder {
 public:
  Decoder(const Json& file, Tables& tables) : is_byte_level_(tables.preparation.is_byte_level) {
    std::vector<Component> steps = components_of(file, "decoder", "decoders");
    if (steps.empty()) replacements_.emplace_back(kSpaceMark, " ");
    for (bool is_fused = false; auto& [type, keys] : steps) {
      require((type == "ByteLevel") == is_byte_level_,
              "the decoder '{:.60}' is not implemented for a pre_tokenizer that {} in ByteLevel", type,
              is_byte_level_ ? "ends" : "does not end");
      if (type == "Metaspace") {
        replace(keys.text({"replacement"}).value_or(kSpaceMark), " ");
        tables.strips_first_space =
            keys.text({"prepend_scheme"}) != "never" && keys.flag({"add_prefix_space"}).value_or(true);
      } else if (type == "Replace") {
        const Json from = member(member(keys.rest(), "pattern"), "String");
        replace(from.is_string() ? from.get<std::string>() : "", keys.text({"content"}).value_or(""));
      } else if (type == "Strip") {
        require(is_fused, "a Strip before Fuse is not implemented");
        keys.only("content", " ");
        keys.only("start", 1);
        keys.only("stop", 0);
        tables.strips_first_space = true;
      } else {
        require(type == "ByteLevel" || type == "ByteFallback" || type == "Fuse",
                "the decoder '{:.60}' is not implemented", type);
        is_fused |= type == "Fuse";
      }
    }
  }

  std::string text_of(std::string spelling) const {
    if (is_byte_level_) {
      std::string bytes = bytes_spelled_by(spelling);
      return bytes.empty() ? spelling : bytes;
    }
    for (const auto& [from, to] : replacements_) spelling = replaced(spelling, from, to);
    return spelling;
  }

 private:
  void replace(const std::string& from, const std::string& to) {
    require(!from.empty() && to.size() <= from.size(),
            "a decoder can only replace a String, by one that is no longer");
    replacements_.emplace_back(from, to);
  }

  bool is_byte_level_;
  std::vector<std::pair<std::string, std::string>> replacements_;
};

int32_t id_in(const Json& id) {
  if (!id.is_number_unsigned() || id >= Tables::kMaxTokens)
    fail("the id {:.40} is not a whole number below the limit of {}", to_text(id), Tables::kMaxTokens);
  return id.get<int32_t>();
}

void set_token(Tables& tables, int32_t id, const std::string& spelling, const std::string& text) {
  if (id >= std::ssize(tables.texts)) {
    tables.texts.resize(id + 1);
    tables.spellings.resize(id + 1);
  }
  tables.spellings[id] = spelling;
  tables.texts[id] = text;
}

// Older files store a merge as the string "left right", and newer ones as an array of two strings.
std::pair<std::string, std::string> halves_of(const Json& merge) {
  if (merge.is_array() && merge.size() == 2 && merge[0].is_string() && merge[1].is_string())
    return {merge[0], merge[1]};
  const std::string text = merge.is_string() ? merge.get<std::string>() : "";
  if (std::ranges::count(text, ' ') != 1) fail("the merge {:.80} is not two tokens", to_text(merge));
  return {text.substr(0, text.find(' ')), text.substr(text.find(' ') + 1)};
}

using Ids = std::unordered_map<std::string, int32_t>;

void read_byte_alphabet(const Ids& ids, ConfigKeys& keys, Alphabet& alphabet) {
  for (int byte = 0; byte < 256; ++byte) {
    const auto found = ids.find(spelling_of_bytes(std::string(1, static_cast<char>(byte))));
    if (found != ids.end()) alphabet.of_byte[byte] = found->second;
  }
  if (std::ranges::count(alphabet.of_byte, Alphabet::kNone) == 0) return;
  keys.only("unk_token", nullptr);
  keys.only("byte_fallback", false);
}

void read_character_alphabet(const Ids& ids, ConfigKeys& keys, Tables& tables) {
  Alphabet& alphabet = tables.alphabet;
  alphabet.has_characters = true;
  for (const auto& [spelling, id] : ids) {
    if (const Character first = first_character(spelling); first.code >= 0 && first.bytes == spelling.size())
      alphabet.of_character[first.code] = id;
  }
  const bool falls_back = keys.flag({"byte_fallback"}).value_or(false);
  for (int byte = 0; byte < 256; ++byte) {
    const auto found = ids.find(fmt::format("<0x{:02X}>", byte));
    if (found == ids.end()) continue;
    tables.texts[found->second] = std::string(1, static_cast<char>(byte));
    if (falls_back) alphabet.of_byte[byte] = found->second;
  }
  alphabet.fuses_unknown = keys.flag({"fuse_unk"}).value_or(false);
  if (const auto unknown = keys.text({"unk_token"}); unknown && ids.contains(*unknown))
    alphabet.unknown = ids.at(*unknown);
}

void read_model(Json model, const Decoder& decoder, Tables& tables) {
  const Json vocabulary = std::move(model["vocab"]), merges = std::move(model["merges"]);
  ConfigKeys keys(std::move(model), "the model's ");
  keys.only("type", "BPE");
  keys.only("dropout", 0);
  keys.only("continuing_subword_prefix", "");
  keys.only("end_of_word_suffix", "");
  require(vocabulary.is_object() && merges.is_array(), "its model needs a vocab and a list of merges");
  const bool skips_merges = keys.flag({"ignore_merges"}).value_or(false),
             is_byte_level = tables.preparation.is_byte_level;
  Ids ids;
  for (const auto& [spelling, number] : vocabulary.items()) {
    const int32_t id = ids[spelling] = id_in(number);
    set_token(tables, id, spelling, decoder.text_of(spelling));
    if (skips_merges) tables.whole_words[is_byte_level ? bytes_spelled_by(spelling) : spelling] = id;
  }
  is_byte_level ? read_byte_alphabet(ids, keys, tables.alphabet) : read_character_alphabet(ids, keys, tables);
  const auto id_of = [&](const std::string& token) {
    const auto found = ids.find(token);
    require(found != ids.end(), "a merge has the token '{:.80}', which the vocab lacks", token);
    return found->second;
  };
  for (const Json& merge : merges) {
    const auto [left, right] = halves_of(merge);
    tables.merges.add(id_of(left), id_of(right), id_of(left + right));
    if (right.starts_with(kSpaceMark)) tables.join_a_space.insert(last_character(left).code);
  }
}

void read_added_tokens(const Json& file, const Decoder& decoder, Tables& tables) {
  for (const Json& entry : member(file, "added_tokens")) {
    require(entry.is_object(), "an added token must be an object");
    ConfigKeys keys(entry, "an added token's ");
    const auto is = [&](const char* name) { return keys.flag({name}).value_or(false); };
    const AddedToken token{id_in(member(entry, "id")), is("special"), is("single_word"), is("lstrip"),
                           is("rstrip")};
    const std::string content = keys.text({"content"}).value_or("");
    const bool after_normalizing = keys.flag({"normalized"}).value_or(!token.special);
    const std::string matched =
        after_normalizing ? tables.preparation.normalize(content, Place::start) : content;
    (after_normalizing ? tables.in_normalized_text : tables.in_raw_text).add(matched, token);
    // A token of the vocabulary, such as one for a byte, keeps its text.
    const bool is_known = token.id < std::ssize(tables.spellings) && tables.spellings[token.id] == content;
    if (tables.preparation.is_byte_level || !is_known)
      set_token(tables, token.id, content,
                tables.preparation.is_byte_level ? matched : decoder.text_of(content));
    tables.added[token.id] = token;
  }
}

void read_template(const Json& file, Tables& tables) {
  for (const auto& [type, keys] : components_of(file, "post_processor", "processors")) {
    if (type == "ByteLevel") continue;
    require(type == "TemplateProcessing",
            "the post_processor '{:.60}' is not implemented; only ByteLevel and TemplateProcessing are",
            type);
    for (std::vector<int32_t>* side = &tables.prompt_prefix;
         const Json& item : member(keys.rest(), "single")) {
      const Json& name = member(member(item, "SpecialToken"), "id");
      if (!name.is_string()) {
        side = &tables.prompt_suffix;
        continue;
      }
      for (const Json& id : member(member(member(keys.rest(), "special_tokens"), name), "ids"))
        side->push_back(id_in(id));
    }
  }
}

}  // namespace

Tokenizer::Tables::Tables(Json file) : preparation(file) {
  require(file["model"].is_object(), "it has no model");
  const Decoder decoder(file, *this);
  read_model(std::move(file["model"]), decoder, *this);
  read_added_tokens(file, decoder, *this);
  read_template(file, *this);
}

std::optional<int32_t> Tokenizer::Tables::added_token(std::string_view content) const {
  const auto found =
      std::ranges::find_if(added, [&](const auto& entry) { return spellings[entry.first] == content; });
  return found != added.end() ? std::optional(found->first) : std::nullopt;
}

}  // namespace mantissa
