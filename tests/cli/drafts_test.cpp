#include "core/text.h"
#include "tests/support/fixture_models.h"
#include "tests/support/tiny_runs.h"

namespace mantissa::test {
namespace {

class Drafts : public TinyRuns {
 protected:
  Drafts() { write("text.txt", sample_text(20000)); }

  static std::string head(const std::string& flags) {
    return "mantissa train --init run/model --data text.txt --batch 4 --warmup 2 --threads 1 " + flags;
  }
  Json generated(const std::string& flags) const {
    return succeed("mantissa generate --json --model run/model --tokens 40 " + flags).json();
  }
};

TEST_F(Drafts, TrainedHeadsSavePassesAndKeepTheText) {
  succeed(
      "mantissa train --data text.txt --layers 2 --heads 2 --width 64 --context 48 --batch 8 --steps 150 "
      "--warmup 10 --lr 1e-2 --threads 1 --out run");
  const Json greedy = generated("--prompt the --temperature 0"), sampled = generated("--prompt the");
  for (const std::string kind : {"medusa", "eagle", "eagle3"}) {
    SCOPED_TRACE(kind);
    succeed(head(
        fmt::format("--draft-head {0} --draft-depth {1} --draft-vocab 40 --steps 120 --lr 1e-2 --out {0}",
                    kind, kind == "eagle" ? 1 : 3)));
    const std::string draft = fmt::format("--prompt the --draft {}/draft ", kind);
    const Json fast = generated(draft + "--temperature 0");
    EXPECT_EQ(fast["ids"], greedy["ids"]);
    EXPECT_GT(fast["tokens_per_pass"], 1.8);
    EXPECT_EQ(generated(draft)["ids"], sampled["ids"]);
  }
  EXPECT_GT(generated("--prompt the --temperature 0 --draft run/model")["tokens_per_pass"], 2.5);
  EXPECT_EQ(generated("--prompt the --temperature 0 --draft LOOKUP")["ids"], greedy["ids"]);
}

TEST_F(Drafts, HeadsResumeToTheSameBitsInAnyPrecisionAndLayout) {
  succeed(tiny("--steps 2 --out run --arch llama --kv-heads 1") +
          " && mantissa quantize --model run/model --format int4 --head int8 --out packed");
  write("records.jsonl", [] {
    std::string lines;
    for (size_t length = 3; length < 60; ++length)
      lines += to_text({{"text", sample_text(length % 13 + 2)}}) + "\n";
    return lines;
  }());
  for (const auto& [ranks, flags] :
       {std::pair(1, "--draft-head eagle3 --precision nvfp4 --optimizer muon --draft-vocab 30"),
        {2, "--draft-head eagle3 --precision fp16 --shard full --draft-depth 2"},
        {2, "--draft-head eagle --precision fp8-delayed --shard optimizer --monitor 2 --report"},
        {1, "--draft-head medusa --precision bf16-fast --optimizer-state lean --micro-batch 1"}}) {
    std::string command =
        (ranks > 1 ? mpirun(ranks) : "") + head(std::string(flags) + " --steps 4 --save-every 2 --out head");
    if (ranks == 1) command = replaced(replaced(command, "run/model", "packed"), "text.txt", "records.jsonl");
    succeed(fmt::format("rm -rf head whole; {0} && cp -r head whole && {0} --resume --from-step 2", command));
    EXPECT_TRUE(same_files("head/draft", "whole/draft")) << command;
  }
}

TEST_F(Drafts, WhatDoesNotFitIsRefusedByName) {
  succeed(tiny("--steps 1 --out run") + " && " + head("--draft-head eagle --steps 1 --out head"));
  EXPECT_TRUE(run(tiny("--draft-head eagle")).refused({"--draft-head", "--init"}));
  EXPECT_TRUE(run(head("--draft-head hydra")).refused({"hydra", "eagle3"}));
  EXPECT_TRUE(run(head("--draft-head eagle --lora 4")).refused({"--lora", "--draft-head"}));
  EXPECT_TRUE(run(head("--draft-head medusa --draft-depth 17")).refused({"--draft-depth", "16"}));
  EXPECT_TRUE(run(head("--draft-head medusa --steps 2 --out head --resume")).refused({"--draft-head"}));
  EXPECT_TRUE(run(head("--steps 2 --out head --resume")).refused({"--draft-head"}));
  const std::string generate = "mantissa generate --prompt a --model ";
  EXPECT_TRUE(run(generate + "head/checkpoints/step-00000001").refused({"draft head"}));
  EXPECT_TRUE(run(generate + "head/draft").refused({"draft head", "--draft"}));
  EXPECT_TRUE(run(generate + "head").refused({"draft head", "head/draft"}));
  EXPECT_TRUE(run(generate + "run/model --draft lokup").refused({"lokup", "lookup"}));
  EXPECT_TRUE(run(generate + "run/model --draft head").refused({"head/draft"}));
  EXPECT_TRUE(run(generate + "run/model --draft lookup --draft-tokens 64").refused({"--draft-tokens", "63"}));
  EXPECT_TRUE(run(generate + "run/model --draft " + fixture("records/model").native())
                  .refused({"--draft", "vocabulary"}));
  EXPECT_TRUE(
      run(generate + "run/model --draft " + fixture("v2/drafts/medusa").native()).refused({"width of 16"}));
  patch_json(at("head/draft/config.json"), R"({"mantissa_format_version": 2})");
  EXPECT_TRUE(run(generate + "run/model --draft head/draft").refused({"newer Mantissa"}));
  EXPECT_GT(
      succeed("mantissa plan --json --init run/model --draft-head eagle3").json()["peak_bytes_per_rank"], 0);
}

TEST_F(Drafts, AFileOfPromptsGivesWhatEachWouldAlone) {
  succeed(tiny("--steps 20 --out run"));
  write(
      "prompts.jsonl",
      "\xEF\xBB\xBF{\"prompt\": \"the\", \"id\": 7}\r\n\r\n{\"Prompt\": \"\"}\r\n{\"prompt\": \"the old\"}");
  const Json all = generated("--prompts prompts.jsonl --max-running 2");
  ASSERT_EQ(all["results"].size(), 3);
  for (size_t index = 0; const char* prompt : {"the", "''", "'the old'"}) {
    const Json one = generated(std::string("--prompt ") + prompt);
    for (const char* key : {"text", "ids", "prompt_ids"})
      EXPECT_EQ(all["results"][index][key], one[key]) << prompt;
    ++index;
  }
  EXPECT_GT(all["tokens_per_s"], 0);
  const std::string generate = "mantissa generate --model run/model --tokens 40 --prompts ";
  EXPECT_TRUE(succeed(generate + "prompts.jsonl")
                  .out.starts_with(to_text({{"text", all["results"][0]["text"]}}) + "\n"));
  write("twice.jsonl", "{\"prompt\": \"a\"}\n{\"prompt\": \"a\"}\n{\"prompt\": \"a\", \"seed\": 5}");
  EXPECT_NE(succeed(generate + "twice.jsonl").err.find("equal prompts"), std::string::npos);
  const Json seeded = generated("--prompts twice.jsonl")["results"];
  EXPECT_EQ(seeded[2]["ids"], generated("--prompt a --seed 5")["ids"]);
  EXPECT_NE(seeded[2]["ids"], seeded[0]["ids"]);
  for (const auto& [content, words] : std::initializer_list<std::pair<std::string, Words>>{
           {"", {"no prompts"}},
           {R"({"prompt": "a", "seed": 0.5})", {"line 1", "'seed'"}},
           {"{\"prompt\": \"a\"}\n{\"text\": \"b\"}", {"line 2", "'prompt'"}},
           {"{\"prompt\": 3}", {"line 1", "not text"}},
           {R"({"prompt": "more than the sixteen bytes"})", {"line 1", "context"}}}) {
    write("bad.jsonl", content);
    EXPECT_TRUE(run(generate + "bad.jsonl").refused(words));
  }
}

TEST_F(Drafts, APackedHeadStaysPackedAndCloseToTheOriginal) {
  for (const std::string tied : {"true", "false"}) {
    succeed("rm -rf run packed plain merged; " + tiny("--steps 30 --out run --tied-head " + tied));
    const std::string quantize =
        "mantissa quantize --json --model run/model --format int8 --activations int8 --activation-scale "
        "group ";
    const Json plain = succeed(quantize + "--out plain").json(),
               packed = succeed(quantize + "--head int8 --out packed").json();
    // Each table of 256 × 64 shrinks from four bytes to one, with a scale for each row.
    EXPECT_NEAR(plain["bytes"].get<double>() - packed["bytes"].get<double>(),
                (tied == "true" ? 1 : 2) * 256 * (64 * 3 - 4), 600);
    EXPECT_LT(
        succeed("mantissa eval --json --model packed --reference run/model --data text.txt").json()["kl"],
        1e-3);
    const auto peak = [&](const char* folder) {
      return succeed(fmt::format("mantissa generate --json --tokens 2 --model {}", folder))
          .json()["peak_bytes"];
    };
    EXPECT_LT(peak("packed"), peak("plain"));
    succeed(
        "mantissa merge --model packed --out merged && mantissa train --init packed --lora 2 --steps 1 "
        "--data text.txt");
  }
}

}  // namespace
}  // namespace mantissa::test
