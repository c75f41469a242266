#include "models/lora.h"
#include "tests/support/fixture_models.h"
#include "tokenizer/text_format.h"

namespace mantissa::test {
namespace {

class Adapters : public Workspace {
 protected:
  testing::AssertionResult refused(const std::string& base, const Words& words) const {
    return fails_with(words, [&] { load_model(ModelFolder(fixture(base)).with_adapter(at("adapter"))); });
  }

  void remove_tensors(const std::string& adapter, const std::string& part) const {
    rename_tensors(copy_fixture("adapters/" + adapter, "adapter") / "adapter_model.safetensors",
                   [&](const std::string& name) { return name.find(part) == std::string::npos ? name : ""; });
  }
};

TEST_F(Adapters, EachKindGivesPeftsLossAppliedMergedAndInsideItsModel) {
  const Json expected = read_json_object(fixture("adapters/expected.json"));
  for (const auto& [name, record] : expected.items()) {
    SCOPED_TRACE(name);
    const std::string base = record["base"];
    const auto applied = load_model(ModelFolder(fixture(base)).with_adapter(fixture("adapters/" + name)));
    save_model(*applied, at("merged"));
    copy(fixture("adapters/" + name), copy_fixture(base, "both"));
    EXPECT_NEAR(loss_of(*applied, recorded_batch(0)), record["loss"].get<double>(), 2e-5);
    for (const char* folder : {"merged", "both"})
      EXPECT_NEAR(loss_of(*load_model(at(folder)), recorded_batch(0)), record["loss"].get<double>(), 2e-5)
          << folder;
    EXPECT_EQ(applied->config().is_tied(), name == "tied" || name == "trained-rows" || base == "gpt2");
  }
}

TEST_F(Adapters, WhatTheConfigPromisesMustBeThere) {
  for (const auto& [adapter, base, part, word] : std::initializer_list<std::array<std::string, 4>>{
           {"llama", "llama", "base_model", "empty"},
           {"llama", "llama", "layers.1.", "layers.1"},
           {"llama", "llama", "lora_B", "lora_B"},
           {"dora", "gemma3", "magnitude", "lora_magnitude_vector"},
           {"biases", "qwen2", "k_proj", "k_proj.bias"},
           {"new-tokens", "llama", "lm_head", "lm_head"},
           {"trained-rows", "llama-tied", "delta", "trainable_tokens_delta"}}) {
    remove_tensors(adapter, part);
    EXPECT_TRUE(refused(base, {word})) << adapter;
  }
}

TEST_F(Adapters, OtherVariantsAndOtherBasesAreRefused) {
  for (const auto& [patch, word] : std::initializer_list<std::array<std::string, 2>>{
           {R"({"velora_config": {"rank": 2}})", "velora_config"},
           {R"({"use_qalora": true})", "use_qalora"},
           {R"({"task_type": "SEQ_CLS"})", "task_type"},
           {R"({"init_lora_weights": "pissa"})", "pissa"},
           {R"({"modules_to_save": true})", "modules_to_save"},
           {R"({"target_modules": ["q_proj", "v_proj"]})", "down_proj"},
           {R"({"rank_pattern": {"q_proj": 3}})", "shape"}}) {
    patch_json(copy_fixture("adapters/llama", "adapter") / "adapter_config.json", patch);
    EXPECT_TRUE(refused("llama", {word}));
  }
  copy_fixture("adapters/llama", "adapter");
  EXPECT_TRUE(refused("gpt2", {"lora_A", "no place"}));
  EXPECT_TRUE(fails_with(
      {"with_adapter"}, [] { load_adapter(*load_model(fixture("llama")), fixture("adapters/new-tokens")); }));
}

TEST_F(Adapters, TheFirstPatternInTheFileWins) {
  std::string config = read_text(copy_fixture("adapters/patterns", "adapter") / "adapter_config.json");
  write("adapter/adapter_config.json",
        config.replace(config.find(R"("0.*q_proj": 7)"), 14, R"("0.*q_proj": 7, ".*0.*q_proj": 1)"));
  EXPECT_NEAR(
      loss_of(*load_model(ModelFolder(fixture("llama")).with_adapter(at("adapter"))), recorded_batch(0)),
      read_json_object(fixture("adapters/expected.json"))["patterns"]["loss"].get<double>(), 2e-5);
}

TEST_F(Adapters, ItsTokenizerTemplateAndEndTokenReplaceTheBases) {
  copy_fixture("llama", "base");
  write("base/tokenizer.json", read_text(fixture("tokenizers/gpt2.json")));
  write("base/chat_template.jinja", "the base's");
  copy_fixture("adapters/llama", "adapter");
  write("adapter/tokenizer.json", read_text(fixture("tokenizers/mistral.json")));
  write("adapter/tokenizer_config.json", R"({"eos_token": "<|end|>", "chat_template": "the adapter's"})");
  const ModelFolder folder = ModelFolder(at("base")).with_adapter(at("adapter"));
  EXPECT_EQ(chat_templates_in(folder.extras().files).at("default"), "the adapter's");
  EXPECT_EQ(folder.end_tokens(), (std::vector{1, 2}));
  EXPECT_EQ(folder.tokenizer().prompt_prefix(), std::vector{1});
}

}  // namespace
}  // namespace mantissa::test
