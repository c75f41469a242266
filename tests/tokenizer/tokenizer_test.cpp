#include <random>

#include "core/check.h"
#include "tests/support/workspace.h"
#include "tokenizer/tokenizer.h"

namespace mantissa::test {
namespace {

using Ids = std::vector<int32_t>;

Tokenizer tiny(const std::string& style) { return Tokenizer(fixture("tokenizers/" + style + ".json")); }

const Json& expected() {
  static const Json kExpected = read_json_object(fixture("tokenizers/expected.json"));
  return kExpected;
}

class Style : public testing::TestWithParam<std::string> {};

INSTANTIATE_TEST_SUITE_P(Tokenizers, Style,
                         testing::Values("gpt2", "smollm", "qwen2", "llama3", "llama2", "mistral", "gemma"),
                         [](const auto& info) { return info.param; });

TEST_P(Style, GivesTheIdsOfTheTokenizersLibrary) {
  const Tokenizer tokenizer = tiny(GetParam());
  for (size_t index = 0; index < expected()["texts"].size(); ++index)
    EXPECT_EQ(tokenizer.encode(expected()["texts"][index].get<std::string>()),
              expected()[GetParam()][index].get<Ids>())
        << index;
  const std::map<std::string, Ids> prefixes{
      {"llama3", {0}}, {"llama2", {1}}, {"mistral", {1}}, {"gemma", {1}}};
  EXPECT_EQ(tokenizer.prompt_prefix(), prefixes.contains(GetParam()) ? prefixes.at(GetParam()) : Ids());
}

TEST_P(Style, AnyBytesComeBack) {
  const Tokenizer tokenizer = tiny(GetParam());
  const std::string alphabet("a7 \n\0\xED\x95\x9C\xF0\x9F\xFF\xC0\x80", 13);
  std::mt19937 random(1);
  for (int trial = 0; trial < 300; ++trial) {
    std::string text(random() % 20, ' ');
    for (char& byte : text) byte = alphabet[random() % alphabet.size()];
    if (GetParam() == "mistral") text.insert(0, "a");  // Metaspace cannot tell a leading space from its own
    EXPECT_EQ(tokenizer.decode(tokenizer.encode(text)), text);
  }
}

TEST_P(Style, RunsOfAMillionNeitherOverflowNorStall) {
  const Tokenizer tokenizer = tiny(GetParam());
  for (const char byte : {'a', ' '}) {
    const std::string text = "x" + std::string(1000000, byte) + "x";
    const Ids ids = tokenizer.encode(text);
    EXPECT_LT(ids.size(), 300000);
    EXPECT_TRUE(tokenizer.decode(ids) == text);
  }
}

TEST_P(Style, AStreamGivesTheIdsOfTheWhole) {
  const Tokenizer tokenizer = tiny(GetParam());
  std::mt19937 random(2);
  std::string text;
  while (text.size() < 2300000)
    text += expected()["texts"][random() % expected()["texts"].size()].get<std::string>();
  Ids streamed;
  int pieces = 0;
  TokenStream stream(tokenizer, [&](std::span<const int32_t> ids) {
    streamed.insert(streamed.end(), ids.begin(), ids.end());
    ++pieces;
  });
  for (size_t first = 0; first < text.size(); first += 70001)
    stream.write(std::string_view(text).substr(first, 70001));
  stream.finish();
  EXPECT_GE(pieces, 3);
  EXPECT_TRUE(streamed == tokenizer.encode(text));
}

TEST(Tokenizers, NormalisingKeepsAnOldHangulVowel) {
  const Tokenizer tokenizer = tiny("qwen2");
  EXPECT_EQ(tokenizer.decode(tokenizer.encode("\u1100\u1161\u11A7")), "\uAC00\u11A7");
}

using TokenizerFiles = Workspace;

TEST_F(TokenizerFiles, WhatIsNotImplementedIsNamed) {
  for (const auto& [patch, word] : std::initializer_list<std::array<const char*, 2>>{
           {R"({"model": {"type": "Unigram"}})", "Unigram"},
           {R"({"model": {"dropout": 0.1}})", "dropout"},
           {R"({"model": {"merges": ["a nothing"]}})", "nothing"},
           {R"({"model": {"vocab": {"a": 99999999999}}})", "limit"},
           {R"({"normalizer": {"type": "Precompiled"}})", "Precompiled"},
           {R"({"pre_tokenizer": {"type": "Whitespace"}})", "Whitespace"},
           {R"({"pre_tokenizer": null})", "ByteLevel"},
           {R"({"pre_tokenizer": {"type": "Split", "pattern": {"String": "a"}, "behavior": "Doubled"}})",
            "Doubled"},
           {R"({"pre_tokenizer": {"type": "Split", "pattern": {"Regex": "(a"}}})", "(a"},
           {R"({"pre_tokenizer": {"type": "Split", "pattern": {"Regex": "[a-z&&b]"}}})", "&&"},
           {R"({"pre_tokenizer": {"type": "Split", "pattern": {"Regex": "a*"}}})", "no text"},
           {R"({"post_processor": {"type": "BertProcessing"}})", "BertProcessing"},
           {R"({"decoder": {"type": "WordPiece"}})", "WordPiece"}}) {
    Json json = read_json_object(fixture("tokenizers/gpt2.json"));
    json.merge_patch(Json::parse(patch));
    const auto file = write("tokenizer.json", json.dump());
    EXPECT_TRUE(fails_with({"tokenizer.json", word}, [&] { return Tokenizer(file); }));
  }
}

TEST(Tokenizers, UnknownCharactersFuse) {
  for (size_t index = 0; index < expected()["texts"].size(); ++index)
    EXPECT_EQ(tiny("unknowns").encode(expected()["texts"][index].get<std::string>()),
              expected()["unknowns"][index].get<Ids>())
        << index;
}

TEST(Tokenizers, OnlyAWholeTextLosesItsFirstSpace) {
  const Ids ids = tiny("llama2").encode("The mill");
  EXPECT_EQ(tiny("llama2").decode(ids), "The mill");
  EXPECT_EQ(tiny("llama2").decode_continuation(ids), " The mill");
}

TEST_F(TokenizerFiles, EverySplitBehavesAsInTheTokenizersLibrary) {
  Json json = read_json_object(fixture("tokenizers/gpt2.json"));
  for (const Json& split : expected()["splits"]) {
    json["pre_tokenizer"] = split["pre_tokenizer"];
    EXPECT_EQ(
        Tokenizer(write("tokenizer.json", json.dump())).encode(expected()["texts"][0].get<std::string>()),
        split["ids"].get<Ids>())
        << split["pre_tokenizer"];
  }
}

TEST_F(TokenizerFiles, VocabAndMergesMakeTheTokenizerOfTheirClass) {
  for (const auto& [style, kind] : {std::pair{"gpt2", "GPT2Tokenizer"}, {"qwen2", "Qwen2TokenizerFast"}}) {
    const Json model = read_json_object(fixture(fmt::format("tokenizers/{}.json", style)))["model"];
    std::string merges = "#version: 0.2\r\n";
    for (const Json& merge : model["merges"])
      merges += (merge.is_string() ? merge.get<std::string>()
                                   : merge[0].get<std::string>() + " " + merge[1].get<std::string>()) +
                "\r\n";
    write("model/vocab.json", model["vocab"].dump());
    write("model/merges.txt", merges + "\r\n");
    write("model/tokenizer_config.json",
          Json{{"tokenizer_class", kind}, {"bos_token", "<|end|>"}, {"add_bos_token", true}}.dump());
    const Tokenizer tokenizer = Tokenizer::of_folder(at("model"));
    for (size_t index = 0; index < expected()["texts"].size(); ++index)
      EXPECT_EQ(tokenizer.encode(expected()["texts"][index].get<std::string>()),
                expected()[style][index].get<Ids>())
          << style << index;
    EXPECT_EQ(tokenizer.prompt_prefix(), Ids{0});
  }
  write("model/tokenizer_config.json", R"({"tokenizer_class": "BartTokenizer"})");
  EXPECT_TRUE(fails_with({"tokenizer_class"}, [&] { Tokenizer::of_folder(at("model")); }));
}

TEST_F(TokenizerFiles, AddedTokensCountWhereverTheyAreRecorded) {
  write("model/tokenizer.json", read_text(fixture("tokenizers/gpt2.json")));
  const auto next = static_cast<int32_t>(tiny("gpt2").size());
  for (const auto& [file, content] : std::initializer_list<std::array<std::string, 2>>{
           {"tokenizer_config.json",
            fmt::format(R"({{"added_tokens_decoder": {{"{}": {{"content": "<new>"}}}}}})", next)},
           {"tokenizer_config.json", R"({"extra_special_tokens": ["<new>"]})"},
           {"added_tokens.json", fmt::format(R"({{"<new>": {}}})", next)},
           {"special_tokens_map.json", R"({"pad_token": {"content": "<new>"}})"}}) {
    write("model/" + file, content);
    EXPECT_EQ(Tokenizer::of_folder(at("model")).encode("<new><|end|>"), (Ids{next, 0})) << content;
    remove(at("model/" + file));
  }
  write("model/added_tokens.json", R"({"<new>": 5})");
  EXPECT_TRUE(fails_with({"<new>", "not free"}, [&] { Tokenizer::of_folder(at("model")); }));
}

TEST_F(TokenizerFiles, TheClassOverridesTheFileAsInTransformers) {
  write("model/tokenizer.json", read_text(fixture("tokenizers/gpt2.json")));
  write("model/tokenizer_config.json", R"({"tokenizer_class": "GPT2Tokenizer", "add_prefix_space": true})");
  EXPECT_EQ(Tokenizer::of_folder(at("model")).encode("mill"), tiny("gpt2").encode(" mill"));
  // Llama's class puts no space after a special token, but Phi-3 follows its file.
  write("model/tokenizer.json", read_text(fixture("tokenizers/llama2.json")));
  write("model/tokenizer_config.json", R"({"tokenizer_class": "LlamaTokenizer"})");
  EXPECT_EQ(Tokenizer::of_folder(at("model")).encode("a<|end|>mill"), tiny("mistral").encode("a<|end|>mill"));
  write("model/config.json", R"({"model_type": "phi3"})");
  EXPECT_EQ(Tokenizer::of_folder(at("model")).encode("a<|end|>mill"), tiny("llama2").encode("a<|end|>mill"));
}

TEST_F(TokenizerFiles, ABomAndCrlfChangeNothing) {
  std::string text = "\xEF\xBB\xBF";
  for (const char byte : read_json_object(fixture("tokenizers/qwen2.json")).dump(1))
    text += byte == '\n' ? "\r\n" : std::string(1, byte);
  EXPECT_EQ(Tokenizer(write("토크 나이저.json", text)).encode(expected()["texts"][1].get<std::string>()),
            expected()["qwen2"][1].get<Ids>());
}

TEST(TokenStream, PassesOnTextWithoutSpacesBeforeItEnds) {
  const Tokenizer tokenizer(fixture("tokenizers/llama3.json"));
  for (const std::string piece : {"学而时习之\n\n", "学而时习之，不亦说乎"}) {
    std::string text;
    while (text.size() < 1'100'000) text += piece;
    std::vector<int32_t> streamed;
    TokenStream stream(tokenizer, [&](std::span<const int32_t> ids) {
      streamed.insert(streamed.end(), ids.begin(), ids.end());
    });
    stream.write(text);
    EXPECT_FALSE(streamed.empty());
    stream.finish();
    EXPECT_TRUE(streamed == tokenizer.encode(text));
  }
}

}  // namespace
}  // namespace mantissa::test
