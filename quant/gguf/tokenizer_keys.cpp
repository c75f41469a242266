#include "quant/gguf/tokenizer_keys.h"

#include <algorithm>
#include <array>

#include "chat/chat_template.h"
#include "core/check.h"
#include "core/json.h"
#include "core/text.h"
#include "tokenizer/tables.h"

namespace mantissa::gguf {
namespace {

using Notes = std::vector<std::string>;
using Prepend = WordSplitter::Prepend;
using Tables = Tokenizer::Tables;

constexpr int32_t kNormal = 1, kUnknown = 2, kControl = 3, kUserDefined = 4, kUnused = 5, kByte = 6;

// The pattern of Mistral's Tekken and of GPT-4o, which tell upper case from lower.
std::string words_by_case(std::string_view endings, std::string_view digits) {
  return fmt::format(
      R"({0}{1}*{2}+{3}|{0}{1}+{2}*{3}|{4}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+)",
      R"([^\r\n\p{L}\p{N}]?)", R"([\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}])", R"([\p{Ll}\p{Lm}\p{Lo}\p{M}])", endings,
      digits);
}

// llama.cpp hard-codes each byte-level pre-tokenizer, so the file stores only its name.
std::string_view splitter_name(const Tables& tables) {
  using Expressions = std::vector<std::string>;
  require(std::ranges::all_of(tables.preparation.normalizers,
                              [](const Normalizer& step) { return step.form.has_value(); }),
          "the tokenizer replaces or prepends text, which llama.cpp's BPE does not");
  Expressions own;
  for (const WordSplitter& splitter : tables.preparation.splitters) {
    require(splitter.prepend == Prepend::never,
            "the tokenizer has add_prefix_space, which llama.cpp's BPE lacks");
    if (splitter.pattern) own.push_back(splitter.isolates() ? splitter.expression : "");
  }
  if (own == Expressions{kGpt2Words}) return "gpt-2";
  if (own == Expressions{R"(\p{N})", kGpt2Words}) return "smollm";
  if (own == Expressions{words_with_digits(R"(\p{N})")}) return "qwen2";
  if (own == Expressions{words_by_case("", R"(\p{N})")}) return "tekken";
  if (own == Expressions{words_by_case("(?i:'s|'t|'re|'ve|'m|'ll|'d)?", R"(\p{N}{1,3})")}) return "gpt-4o";
  require(own == Expressions{words_with_digits(R"(\p{N}{1,3})")},
          "the tokenizer does not cut words as those of GPT-2, GPT-4o, SmolLM, Llama 3, Qwen2 or Mistral do, "
          "so llama.cpp would give other tokens");
  return "llama-bpe";
}

struct Vocabulary {
  Vocabulary(const Tokenizer& tokenizer, int64_t size) : spellings(size), kinds(size, kNormal) {
    const Tables* tables = tokenizer.tables();
    for (int32_t id = 0; id < size; ++id) {
      if (id < tokenizer.size())
        spellings[id] =
            tables != nullptr ? tables->spellings[id] : spelling_of_bytes(tokenizer.decode({&id, 1}));
      if (spellings[id].empty())
        std::tie(spellings[id], kinds[id]) = std::pair(fmt::format("[PAD{}]", id), kUnused);
    }
    if (tables == nullptr) return;
    for (const auto& [id, token] : tables->added) {
      if (id >= size) break;
      // llama.cpp would print a user-defined token's space marks as they are.
      const bool has_spaces =
          tables->alphabet.has_characters && spellings[id].find(kSpaceMark) != std::string::npos;
      kinds[id] = token.special ? kControl : (has_spaces ? kNormal : kUserDefined);
    }
    if (!tables->alphabet.has_characters) return;
    kinds.resize(std::max(size, tokenizer.size()));
    for (const int32_t id : tables->alphabet.of_byte) kinds[id] = kByte;
    if (tables->alphabet.unknown != Alphabet::kNone) kinds[tables->alphabet.unknown] = kUnknown;
    kinds.resize(size);
  }

  std::vector<std::string> spellings;
  std::vector<int32_t> kinds;
};

void add_byte_level(const Tables* tables, Metadata& metadata, Notes& notes) {
  const std::string_view splitter = tables != nullptr ? splitter_name(*tables) : "gpt-2";
  std::vector<std::string> merges;
  for (size_t rank = 0; tables != nullptr && rank < tables->merges.pairs.size(); ++rank) {
    const auto [left, right] = tables->merges.pairs[rank];
    merges.push_back(fmt::format("{} {}", tables->spellings[left], tables->spellings[right]));
  }
  metadata.add("tokenizer.ggml.model", "gpt2");
  metadata.add("tokenizer.ggml.pre", splitter);
  metadata.add("tokenizer.ggml.merges", merges);
  if (tables != nullptr && tables->whole_words.empty() == (splitter == "llama-bpe" || splitter == "tekken"))
    notes.emplace_back(
        "llama.cpp takes the opposite of the tokenizer's ignore_merges, so some words get other tokens");
}

// llama.cpp's SentencePiece has no list of merges. It joins the pair whose result has the highest score, so a
// token's score is minus the rank of the first merge that gives it.
void add_sentencepiece(const Tables& tables, int64_t size, Metadata& metadata, Notes& notes) {
  require(
      std::ranges::count(tables.alphabet.of_byte, Alphabet::kNone) == 0,
      "the tokenizer lacks byte_fallback or some of its 256 tokens, which llama.cpp's SentencePiece needs");
  std::string sample = tables.preparation.normalize("a b", Place::start);
  for (const WordSplitter& splitter : tables.preparation.splitters) {
    std::string joined;
    splitter.split(sample, Place::start, [&](std::string_view word, Place /*place*/) { joined += word; });
    sample = joined;
    if (splitter.prepend != Prepend::never)
      notes.emplace_back(
          "llama.cpp puts a space before the text and after each special token, even where the tokenizer "
          "does not");
    if (splitter.pattern && splitter.expression != " ")
      notes.emplace_back(
          "llama.cpp does not split the text before merging, so a few words may get other tokens");
  }
  const std::string plain = fmt::format("a{}b", kSpaceMark);
  require(sample == plain || sample == kSpaceMark + plain,
          "the tokenizer does not mark spaces as SentencePiece does, so llama.cpp would give other tokens");
  std::unordered_map<std::string, float> by_spelling;
  for (float score = 0; const auto& [left, right] : tables.merges.pairs)
    by_spelling.try_emplace(tables.spellings[left] + tables.spellings[right], --score);
  std::vector<float> scores(size, -1e9F);
  for (size_t id = 0; id < std::min(scores.size(), tables.spellings.size()); ++id) {
    if (const auto found = by_spelling.find(tables.spellings[id]); found != by_spelling.end())
      scores[id] = found->second;
  }
  metadata.add("tokenizer.ggml.model", "llama");
  metadata.add("tokenizer.ggml.pre", "default");
  metadata.add("tokenizer.ggml.scores", scores);
  metadata.add_flag("tokenizer.ggml.add_space_prefix", sample != plain);
  if (tables.alphabet.unknown != Alphabet::kNone)
    metadata.add("tokenizer.ggml.unknown_token_id", int64_t{tables.alphabet.unknown});
}

bool strips_as_phi3(const Tables& tables) {
  const auto has = [&](const char* token) { return tables.added_token(token).has_value(); };
  return std::ranges::all_of(std::array{"</s>", "<unk>", "<s>", "<|endoftext|>"}, has) &&
         std::ranges::any_of(tables.added, [](const auto& entry) { return entry.second.strips_right; });
}

// llama.cpp strips the spaces after special tokens if the model's name mentions Phi-3, and then fails to load
// a file that lacks that model's tokens. So the name must mention it for such a tokenizer, and for no other.
void add_name(std::string name, const Tables* tables, Metadata& metadata) {
  const bool must_mention = tables != nullptr && strips_as_phi3(*tables);
  bool mentions = false;
  for (const std::string_view word : {"phi3", "phi-3"}) {
    mentions |= lower_case(name).find(word) != std::string::npos;
    for (size_t at = 0; !must_mention && (at = lower_case(name).find(word)) != std::string::npos;)
      name = fmt::format("{} {}", name.substr(0, at + 3), name.substr(at + word.size() - 1));
  }
  if (must_mention && !mentions) name += name.empty() ? "phi3" : " (phi3)";
  if (!name.empty()) metadata.add("general.name", name);
}

void note_differences(const Tables& tables, Notes& notes) {
  if (std::ranges::any_of(tables.preparation.normalizers,
                          [](const Normalizer& step) { return step.form.has_value(); }))
    notes.emplace_back(
        "llama.cpp does not normalise Unicode, so give it text in the tokenizer's normal form");
  const auto looks_around = [&](const auto& entry) {
    return entry.second.single_word || entry.second.strips_left ||
           (entry.second.strips_right && !strips_as_phi3(tables));
  };
  if (std::ranges::any_of(tables.added, looks_around))
    notes.emplace_back("llama.cpp ignores the added tokens' lstrip, rstrip and single_word");
}

// Those of the tokenizer, of both configs, and of the chat template, in that order.
std::vector<int32_t> all_end_tokens(const ModelFolder& folder, const TextFormat& text) {
  std::vector<int32_t> ends = text.end_tokens, others;
  if (!folder.extras().settings.empty()) {
    for (const Json& id : Json::parse(folder.extras().settings).value("eos_token_id", Json())) {
      if (id.is_number_unsigned() && id < folder.config().vocab) others.push_back(id.get<int32_t>());
    }
  }
  try {
    if (!text.chat_templates.empty())
      std::ranges::copy(ChatTemplate(text).end_tokens(), std::back_inserter(others));
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): llama.cpp may run a template that we cannot
  }
  for (const int32_t id : others) {
    if (std::ranges::count(ends, id) == 0) ends.push_back(id);
  }
  return ends;
}

// There are keys for three. llama.cpp also stops at some usual spellings, so those tokens need none.
void add_end_tokens(std::vector<int32_t> ends, const Vocabulary& vocabulary, Metadata& metadata,
                    Notes& notes) {
  constexpr std::array kKeys{"eos_token_id", "eot_token_id", "eom_token_id"};
  constexpr auto kUsual =
      std::to_array<std::string_view>({"<|eot_id|>", "<|im_end|>", "<|end|>", "<end_of_turn>",
                                       "<|endoftext|>", "<|eom_id|>", "<|end_of_text|>"});
  for (size_t index = ends.size(); ends.size() > kKeys.size() && --index > 0;) {
    if (std::ranges::count(kUsual, vocabulary.spellings[ends[index]]) > 0)
      ends.erase(ends.begin() + static_cast<int64_t>(index));
  }
  for (size_t index = 0; index < ends.size(); ++index) {
    index < kKeys.size() ? metadata.add(fmt::format("tokenizer.ggml.{}", kKeys[index]), int64_t{ends[index]})
                         : notes.push_back(fmt::format(
                               "a GGUF file holds three end tokens, so give llama.cpp {} as a stop word",
                               vocabulary.spellings[ends[index]]));
  }
}

// Says whether llama.cpp adds the token `side`, bos or eos, to a prompt. As in its own converter,
// tokenizer_config.json overrides the tokenizer's template.
bool adds(const char* side, const std::vector<int32_t>& by_template, const ModelFolder& folder,
          Notes& notes) {
  require(by_template.size() <= 1,
          "the tokenizer puts {} tokens on one side of a prompt, and llama.cpp can put only one",
          by_template.size());
  const std::string key = fmt::format("add_{}_token", side);
  const Json stated = settings_in(folder.extras().files, kTokenizerConfigFile).value(key, Json());
  if (!stated.is_boolean() || stated == !by_template.empty()) return !by_template.empty();
  notes.push_back(
      fmt::format("llama.cpp will obey tokenizer_config.json's {}, whereas Mantissa and `transformers` 5 "
                  "follow tokenizer.json, which says the opposite",
                  key));
  return stated;
}

void add_special_tokens(const ModelFolder& folder, const Tokenizer& tokenizer, const Vocabulary& vocabulary,
                        Metadata& metadata, Notes& notes) {
  const TextFormat text(tokenizer, folder.extras().files, folder.start_token(), folder.end_tokens());
  const Tables* tables = tokenizer.tables();
  const std::vector<int32_t> prefix = tokenizer.prompt_prefix(),
                             suffix = tables != nullptr ? tables->prompt_suffix : prefix;
  std::vector<int32_t> ends = tables != nullptr ? all_end_tokens(folder, text) : std::vector<int32_t>();
  // llama.cpp appends the token that it knows as eos.
  if (!suffix.empty()) {
    std::erase(ends, suffix[0]);
    ends.insert(ends.begin(), suffix[0]);
  }
  const auto is_beyond = [&](int32_t id) { return id >= folder.config().vocab; };
  require(std::ranges::none_of(ends, is_beyond) && std::ranges::none_of(prefix, is_beyond),
          "the tokenizer's start or end token is outside the model's vocabulary");
  // It needs an end token, so a model without one gets the zero byte's, which text never holds.
  if (ends.empty()) ends = {tables != nullptr ? std::max(tables->alphabet.of_byte[0], 0) : 0};
  const auto named = [&](const char* name) {
    const auto id =
        text.special_tokens.contains(name) ? tables->added_token(text.special_tokens.at(name)) : std::nullopt;
    return id && is_beyond(*id) ? std::nullopt : id;
  };
  metadata.add_flag("tokenizer.ggml.add_bos_token", adds("bos", prefix, folder, notes));
  metadata.add_flag("tokenizer.ggml.add_eos_token", adds("eos", suffix, folder, notes));
  metadata.add(
      "tokenizer.ggml.bos_token_id",
      int64_t{prefix.empty() ? named("bos_token").value_or(text.start_token.value_or(ends[0])) : prefix[0]});
  if (const auto padding = named("pad_token"))
    metadata.add("tokenizer.ggml.padding_token_id", int64_t{*padding});
  add_end_tokens(ends, vocabulary, metadata, notes);
  std::vector<std::string> names;
  for (const auto& [name, source] : text.chat_templates) {
    metadata.add(name == "default" ? "tokenizer.chat_template" : "tokenizer.chat_template." + name, source);
    if (name != "default") names.push_back(name);
  }
  if (!names.empty()) metadata.add("tokenizer.chat_templates", names);
}

}  // namespace

Notes add_tokenizer(const ModelFolder& folder, const std::string& name, Metadata& metadata) {
  const Tokenizer tokenizer = folder.tokenizer();
  const Tables* tables = tokenizer.tables();
  const int64_t vocab = folder.config().vocab;
  require(tables != nullptr || vocab == tokenizer.size(),
          "the model has a vocabulary of {} but no tokenizer.json, which a GGUF file needs; copy that into "
          "its folder",
          vocab);
  // Gemma 3's text models lack a row for their tokenizer's last token, which marks an image.
  for (int64_t id = vocab; id < tokenizer.size(); ++id)
    require(tables->added.contains(static_cast<int32_t>(id)),
            "the tokenizer has {} tokens, but the model only {}", tokenizer.size(), vocab);
  Notes notes;
  tables != nullptr && tables->alphabet.has_characters ? add_sentencepiece(*tables, vocab, metadata, notes)
                                                       : add_byte_level(tables, metadata, notes);
  const Vocabulary vocabulary(tokenizer, vocab);
  metadata.add("tokenizer.ggml.tokens", vocabulary.spellings);
  metadata.add("tokenizer.ggml.token_type", vocabulary.kinds);
  add_special_tokens(folder, tokenizer, vocabulary, metadata, notes);
  add_name(name, tables, metadata);
  if (tables != nullptr) note_differences(*tables, notes);
  return notes;
}

}  // namespace mantissa::gguf
