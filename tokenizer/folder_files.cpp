#include "tokenizer/folder_files.h"

#include <algorithm>
#include <array>
#include <set>
#include <sstream>

#include "core/check.h"
#include "core/files.h"
#include "core/text.h"
#include "tokenizer/components.h"
#include "tokenizer/tables.h"

namespace mantissa {
namespace {

constexpr int64_t kMaxCompanionBytes = int64_t{256} << 20;
constexpr const char* kSpecialTokensFile = "special_tokens_map.json";
constexpr std::array kCompanionFiles{"tokenizer.json",        kTokenizerConfigFile, kSpecialTokensFile,
                                     "added_tokens.json",     "vocab.json",         "merges.txt",
                                     "tokenizer.model",       kChatTemplateFile,    "chat_template.json",
                                     "generation_config.json"};

std::string text_in(const Json& value) { return value.is_string() ? value.get<std::string>() : ""; }

// A token is recorded as its text, or as an object with that text and its options.
std::string content_of(const Json& token) {
  return text_in(token.is_object() ? member(token, "content") : token);
}

// The class that `transformers` takes, without "Tokenizer" and what follows it.
std::string class_of(const Json& settings, const Json& config) {
  const std::string type = text_in(member(config, "model_type"));
  std::string named = text_in(member(settings, "tokenizer_class"));
  if (named.empty()) named = text_in(member(config, "tokenizer_class"));
  if (named.empty() && type == "llama") return "Llama";
  if (named.empty())
    return type.starts_with("qwen") ? "Qwen2" : (type == "gpt2" || type.empty() ? "GPT2" : "");
  // For these families it ignores Llama's class.
  if (named.starts_with("Llama") && (type == "phi3" || type == "mistral" || type == "ministral")) return "";
  return named.substr(0, named.find("Tokenizer"));
}

Json merges_in(std::string_view text) {
  Json merges = Json::array();
  std::istringstream lines{std::string(without_bom(text))};
  for (std::string line; std::getline(lines, line);) {
    if (line.ends_with('\r')) line.pop_back();
    if (!line.empty() && !line.starts_with("#version")) merges.push_back(line);
  }
  return merges;
}

// The tokenizer.json that a vocab.json and a merges.txt stand for.
Json from_vocab_and_merges(const CompanionFiles& files, const std::string& kind) {
  require(kind == "GPT2" || kind == "Qwen2",
          "without a tokenizer.json, the tokenizer_class must be GPT2Tokenizer or Qwen2Tokenizer; save the "
          "tokenizer again with `transformers`");
  Json file{
      {"model", {{"merges", merges_in(files.at("merges.txt"))}}},
      {"pre_tokenizer", {{"type", "ByteLevel"}, {"add_prefix_space", false}, {"use_regex", kind == "GPT2"}}}};
  file["model"]["vocab"] = parse_json_object(files.at("vocab.json"), "vocab.json");
  if (kind == "GPT2") return file;
  const Json words{{"type", "Split"}, {"pattern", {{"Regex", words_with_digits(R"(\p{N})")}}}};
  file["pre_tokenizer"] = {{"type", "Sequence"}, {"pretokenizers", {words, file["pre_tokenizer"]}}};
  file["normalizer"] = {{"type", "NFC"}};
  return file;
}

// Where a class builds its own pre-tokenizer, tokenizer_config.json's settings override those of
// tokenizer.json.
void apply_class(const std::string& kind, const Json& settings, Json& file) {
  ConfigKeys keys(settings, std::string(kTokenizerConfigFile) + "'s ");
  const std::optional<bool> adds_space = keys.flag({"add_prefix_space"});
  Json& stages = file["pre_tokenizer"];
  Json& last = member(stages, "pretokenizers").is_array() && !stages["pretokenizers"].empty()
                   ? stages["pretokenizers"].back()
                   : stages;
  if (member(last, "type") == "ByteLevel") {
    if (adds_space && (kind == "GPT2" || kind == "Qwen2")) last["add_prefix_space"] = *adds_space;
    return;
  }
  if (kind != "Llama" || member(member(file, "model"), "byte_fallback") != true) return;
  const char* scheme =
      !adds_space.value_or(true) ? "never" : (keys.flag({"legacy"}).value_or(false) ? "always" : "first");
  file["normalizer"] = nullptr;
  file["decoder"] = stages = {{"type", "Metaspace"}, {"prepend_scheme", scheme}, {"split", false}};
}

// Extends a tokenizer.json's added tokens by those that the other files record.
class AddedTokenList {
 public:
  explicit AddedTokenList(Json& file)
      : list_(file["added_tokens"]), vocab_(member(member(file, "model"), "vocab")) {
    if (list_.is_null()) list_ = Json::array();
    require(list_.is_array() && vocab_.is_object(),
            "it needs a BPE model with a vocab, and a list of added_tokens");
    for (const Json& id : vocab_) note_id(id);
    for (size_t index = 0; index < list_.size(); ++index) {
      note_id(member(list_[index], "id"));
      places_[content_of(list_[index])] = index;
    }
  }

  bool knows(const std::string& content) const {
    return places_.contains(content) || vocab_.contains(content);
  }
  Json id_of(const std::string& content) const {
    return places_.contains(content) ? member(list_[places_.at(content)], "id") : member(vocab_, content);
  }

  // `token` is an object. A token that is listed already takes its options only if it `overrides`. Without an
  // id, a new token takes the next free one.
  void add(Json token, bool overrides) {
    const std::string content = content_of(token);
    if (content.empty() || (places_.contains(content) && !overrides)) return;
    const Json recorded = member(token, "id");
    require(
        knows(content) || recorded.is_null() || (recorded.is_number_unsigned() && !taken_.contains(recorded)),
        "the added token '{:.80}' has the id {:.20}, which is not free", content, to_text(recorded));
    token["id"] = knows(content)
                      ? id_of(content)
                      : (recorded.is_null() ? Json(taken_.empty() ? 0 : *taken_.rbegin() + 1) : recorded);
    note_id(token["id"]);
    list_[places_.try_emplace(content, list_.size()).first->second] = std::move(token);
  }

  void add_special(const Json& token) {
    Json entry = token.is_object() ? token : Json{{"content", token}};
    entry["special"] = true;
    add(std::move(entry), false);
  }

 private:
  void note_id(const Json& id) {
    if (id.is_number_unsigned()) taken_.insert(id.get<uint64_t>());
  }

  Json& list_;
  const Json& vocab_;
  std::map<std::string, size_t> places_;
  std::set<uint64_t> taken_;
};

// The special tokens with their options, in the order in which `transformers` gives ids to new ones.
std::vector<Json> special_tokens_of(const Json& settings) {
  const std::array usual{"bos_token", "eos_token", "unk_token", "sep_token",
                         "pad_token", "cls_token", "mask_token"};
  std::vector<Json> tokens;
  tokens.reserve(settings.size());
  for (const char* name : usual) tokens.push_back(member(settings, name));
  for (const auto& [name, token] : settings.items()) {
    if (name.ends_with("_token")) tokens.push_back(token);
  }
  for (const char* list : {"extra_special_tokens", "additional_special_tokens"})
    tokens.insert(tokens.end(), member(settings, list).begin(), member(settings, list).end());
  std::erase_if(tokens, [](const Json& token) { return content_of(token).empty(); });
  return tokens;
}

void add_recorded_tokens(const CompanionFiles& files, const Json& settings, bool is_gpt2_like, Json& file) {
  AddedTokenList list(file);
  for (const auto& [id, token] : member(settings, "added_tokens_decoder").items()) {
    require(token.is_object(), "each entry of added_tokens_decoder must be an object");
    Json entry = token;
    entry["id"] = parse_number<uint64_t>("a key of added_tokens_decoder", id);
    list.add(std::move(entry), true);
  }
  // The two older files count only where tokenizer_config.json lists no added tokens.
  const bool is_older = !settings.contains("added_tokens_decoder");
  Json named = settings;
  if (is_older) named.update(settings_in(files, kSpecialTokensFile));
  const std::vector<Json> specials = special_tokens_of(named);
  const Json older = is_older ? settings_in(files, "added_tokens.json") : Json::object();
  for (const auto& [content, id] : older.items())
    list.add({{"content", content},
              {"id", id},
              {"special", std::ranges::count(specials, content, content_of) > 0}},
             false);
  for (const Json& token : specials) list.add_special(token);
  if (is_gpt2_like && !named.contains("unk_token") && list.knows("<|endoftext|>"))
    list.add_special("<|endoftext|>");
  if (files.contains("tokenizer.json")) return;
  // Only then does `transformers` obey add_bos_token and add_eos_token.
  Json& processor = file["post_processor"] = {{"type", "TemplateProcessing"}};
  for (const std::string side : {"bos", "", "eos"}) {
    if (side.empty()) processor["single"].push_back("the text");
    if (member(settings, fmt::format("add_{}_token", side)) != true) continue;
    const std::string content = content_of(named.value(side + "_token", Json("<|endoftext|>")));
    if (!list.knows(content)) continue;
    processor["single"].push_back({{"SpecialToken", {{"id", side}}}});
    processor["special_tokens"][side]["ids"].push_back(list.id_of(content));
  }
}

}  // namespace

CompanionFiles companion_files(const std::filesystem::path& folder) {
  std::vector<std::filesystem::path> names(kCompanionFiles.begin(), kCompanionFiles.end());
  for (const std::filesystem::path& file : entries_of(folder / kNamedTemplatesFolder)) {
    if (file.extension() == ".jinja") names.push_back(kNamedTemplatesFolder / file.filename());
  }
  CompanionFiles files;
  for (const std::filesystem::path& name : names) {
    // A dangling link is a read error, so that it does not pass for an absent file.
    if (is_taken(folder / name)) files[name] = read_file(folder / name, kMaxCompanionBytes);
  }
  return files;
}

bool is_companion_file(const std::filesystem::path& name) {
  return name == kNamedTemplatesFolder || std::ranges::count(kCompanionFiles, name.native()) > 0;
}

Json settings_in(const CompanionFiles& files, const char* name) {
  return files.contains(name) ? parse_python_json_object(files.at(name), name) : Json::object();
}

bool has_vocabulary(const CompanionFiles& files) {
  return files.contains("tokenizer.json") || (files.contains("vocab.json") && files.contains("merges.txt"));
}

std::map<std::string, std::string> special_tokens_in(const CompanionFiles& files) {
  std::map<std::string, std::string> tokens;
  for (const char* file : {kSpecialTokensFile, kTokenizerConfigFile}) {
    const Json settings = settings_in(files, file);
    for (const auto& [name, token] : settings.items()) {
      if (name.ends_with("_token") && !content_of(token).empty()) tokens[name] = content_of(token);
    }
  }
  return tokens;
}

Tokenizer tokenizer_of(const CompanionFiles& files, const Json& config, const std::filesystem::path& folder) {
  if (!has_vocabulary(files)) return {};
  const bool is_whole = files.contains("tokenizer.json");
  const std::filesystem::path origin = folder / (is_whole ? "tokenizer.json" : "vocab.json");
  Json file = is_whole ? parse_json_object(files.at("tokenizer.json"), origin) : Json();
  try {
    const Json settings = settings_in(files, kTokenizerConfigFile);
    const std::string kind = class_of(settings, config);
    if (!is_whole) file = from_vocab_and_merges(files, kind);
    if (member(member(file, "model"), "vocab").is_object()) {
      apply_class(kind, settings, file);
      add_recorded_tokens(files, settings, kind == "GPT2" || kind == "Qwen2", file);
    }
  } catch (const Error& error) {
    fail("the tokenizer in {}: {}", folder, error.what());
  }
  return tokenizer_in(std::move(file), origin);
}

Tokenizer tokenizer_in(Json file, const std::filesystem::path& origin) {
  try {
    return Tokenizer(std::make_shared<Tokenizer::Tables>(std::move(file)));
  } catch (const Error& error) {
    fail("{}: {}", origin, error.what());
  }
}

}  // namespace mantissa
