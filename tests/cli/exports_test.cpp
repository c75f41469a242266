// What a command writes keeps all that the model needs, and holds only finite numbers.
#include "tests/support/fixture_models.h"
#include "tests/support/gguf_reader.h"
#include "tests/support/gradient_check.h"
#include "tests/support/tiny_runs.h"

namespace mantissa::test {
namespace {

class Exports : public TinyRuns {
 protected:
  Transformer& save(const std::string& tokenizer, TransformerConfig config = {.arch = Architecture::llama}) {
    std::tie(config.layers, config.width, config.vocab, config.context) = std::tuple(2, 32, 410, 16);
    randomize(model_.emplace(config), 0.2F);
    remove_all(at("model"));
    save_model(*model_, at("model"));
    if (!tokenizer.empty())
      write("model/tokenizer.json", read_text(fixture("tokenizers/" + tokenizer + ".json")));
    return *model_;
  }

  GgufFile exported() {
    notes_ = succeed("mantissa export --model model --gguf f32 --out out.gguf").err;
    return GgufFile(at("out.gguf"));
  }

  std::optional<Transformer> model_;
  std::string notes_;
};

TEST_F(Exports, GgufGetsEveryEndTokenStartRuleAndTemplate) {
  save("gpt2");
  patch_json(at("model/config.json"), R"({"eos_token_id": [7, 8]})");
  write("model/generation_config.json", R"({"eos_token_id": 9})");
  write("model/tokenizer_config.json",
        R"({"eos_token": "<|end|>", "bos_token": "<|end|>", "add_bos_token": true})");
  write("model/chat_template.json", R"({"chat_template": "{{ messages[0].content }}"})");
  patch_json(at("model/tokenizer.json"),
             R"({"post_processor": {"type": "TemplateProcessing", "special_tokens": {"e": {"ids": [0]}},
                                             "single": [{"Sequence": {"id": "A"}}, {"SpecialToken": {"id": "e"}}]}})");
  const Json keys = exported().keys;
  for (const auto& [key, value] :
       {std::pair{"eos_token_id", 0}, {"eot_token_id", 9}, {"eom_token_id", 7}, {"bos_token_id", 0}})
    EXPECT_EQ(keys[std::string("tokenizer.ggml.") + key], value) << key;
  EXPECT_EQ(keys["tokenizer.ggml.add_bos_token"], true);
  EXPECT_EQ(keys["tokenizer.ggml.add_eos_token"], true);
  EXPECT_EQ(keys["tokenizer.chat_template"], "{{ messages[0].content }}");
  EXPECT_TRUE(mentions(notes_, {"three end tokens", "add_bos_token"}));
  succeed(
      "mantissa quantize --model model --format int8 --out packed && cmp model/chat_template.json "
      "packed/chat_template.json");
}

TEST_F(Exports, SentencePieceGetsScoresInTheOrderOfItsMerges) {
  for (const auto& [style, prefix] : {std::pair{"llama2", true}, {"mistral", true}, {"gemma", false}}) {
    save(style, {.arch = prefix ? Architecture::llama : Architecture::gemma3});

    const Json keys = exported().keys, model = read_json_object(at("model/tokenizer.json"))["model"];
    EXPECT_EQ(keys["tokenizer.ggml.model"], "llama");
    EXPECT_EQ(keys["tokenizer.ggml.add_space_prefix"], prefix);
    EXPECT_EQ(keys["tokenizer.ggml.token_type"][model["vocab"]["<0x0A>"].get<size_t>()], 6);
    for (int rank = 0; rank < 5; ++rank) {
      const size_t id = model["vocab"][model["merges"][rank][0].get<std::string>() +
                                       model["merges"][rank][1].get<std::string>()];
      EXPECT_EQ(keys["tokenizer.ggml.scores"][id], -1 - rank);
    }
  }
}

TEST_F(Exports, GemmasNormsGainOneAndCarryItsScale) {
  Transformer& model = save("gemma", {.arch = Architecture::gemma3,
                                      .sliding_window = 5,
                                      .sliding_layers = {true, false},
                                      .query_scalar = 32});
  const GgufFile file = exported();
  for (const auto& [name, norm, factor] :
       {std::tuple{"blk.1.attn_q_norm.weight", &*model.blocks[1].query_norm, 0.5},
        {"blk.1.post_ffw_norm.weight", &*model.blocks[1].mlp_out_norm, 1}}) {
    Doubles expected = doubles(norm->weight.value());
    for (double& gain : expected) gain = (gain + 1) * factor;
    EXPECT_TRUE(close(file.tensors.at(name).values, expected, 1e-6)) << name;
  }
  EXPECT_EQ(file.keys["gemma3.attention.sliding_window_pattern"], 2);
  save("mistral", {.arch = Architecture::mistral, .sliding_window = 5});
  EXPECT_EQ(exported().keys["llama.context_length"], 5);
  EXPECT_TRUE(mentions(notes_, {"no sliding window"}));
}

TEST_F(Exports, NothingOverflowsToInfinity) {
  for (const auto& [value, command] : {std::pair{1e5F, "quantize --format int8 --dtype fp16"},
                                       {3.4e38F, "quantize --format int8 --dtype bf16"}}) {
    save("").token_embedding.weight.assign(constant(value));
    save_model(*model_, at("model"));
    EXPECT_TRUE(run(fmt::format("mantissa {} --model model --out packed", command))
                    .refused({"embed_tokens", "too large"}));
    EXPECT_FALSE(exists(at("packed")));
  }
  save("gpt2").blocks[0].mlp_norm.weight.assign(constant(1e30F));
  save_model(*model_, at("model"));
  for (const char* command :
       {"quantize --format int4 --method gptq", "quantize --format int4", "export --gguf q4_k_m"}) {
    EXPECT_TRUE(run(fmt::format("mantissa {} --model model --data text.txt --out packed", command))
                    .refused({"finite"}))
        << command;
    EXPECT_FALSE(exists(at("packed")));
  }
}

TEST_F(Exports, TextNeedsATokenizerUnlessTheModelIsOneOfBytes) {
  succeed(tiny("--steps 1 --vocab 600 --out run") + " && mantissa eval --model run/model --data text.txt");
  patch_json(at("run/model/config.json"), R"({"mantissa_format_version": null})");
  EXPECT_TRUE(run("mantissa eval --model run/model --data text.txt").refused({"tokenizer.json", "600"}));
}

// Smoothing changes the norms and the layer before, so a slip there would show as a large divergence.
TEST_F(Exports, EveryFamilyTakesEveryMethod) {
  for (const Architecture arch : {Architecture::qwen3, Architecture::gemma3, Architecture::mistral,
                                  Architecture::phi3, Architecture::smollm3}) {
    save("", {.arch = arch, .sliding_window = 5});
    for (const auto& [flags, bound] : {std::pair{"int8 --method awq", 1e-3},
                                       {"int8 --method smoothquant --smoothing 0.5", 3e-3},
                                       {"int8 --method gptq", 1e-3},
                                       {"int8 --method yaqa", 1e-3},
                                       {"int4 --method atom --outliers 8", 0.5},
                                       {"int8 --sparse sparsegpt", 1}})
      EXPECT_LT(succeed(fmt::format("rm -rf packed; mantissa quantize --json --model model --data text.txt "
                                    "--out packed --format {}",
                                    flags))
                    .json()["kl"]
                    .get<double>(),
                bound)
          << name_of(arch) << " " << flags;
  }
}

TEST_F(Exports, TheNameDoesNotMakeLlamaCppExpectPhi3sTokens) {
  save("gpt2");
  succeed("mantissa export --model model --gguf f32 --out Phi-3-or-phi3.gguf");
  EXPECT_EQ(GgufFile(at("Phi-3-or-phi3.gguf")).keys["general.name"], "Phi 3-or-phi 3");
}

TEST_F(Exports, NotesOnVllmFollowItsSchemes) {
  save("", {.arch = Architecture::llama, .mlp_width = 32});
  for (const auto& [flags, note] :
       std::initializer_list<std::array<std::string, 2>>{{"int8 --activations int8", ""},
                                                         {"int8 --activation-scale tensor", "no scheme"},
                                                         {"fp8 --activation-scale tensor", ""},
                                                         {"int4 --group-size 32 --activations fp8", "Hopper"},
                                                         {"int4 --group-size 16", "Marlin"},
                                                         {"mxfp8", "rounds the inputs"}}) {
    const std::string notes =
        succeed("rm -rf packed; mantissa quantize --model model --out packed --format " + flags).err;
    EXPECT_EQ(notes.find("vLLM") == std::string::npos, note.empty()) << flags;
    EXPECT_TRUE(mentions(notes, {note})) << flags;
  }
}

}  // namespace
}  // namespace mantissa::test
