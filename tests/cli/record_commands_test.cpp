// The commands on documents and chats.

#include "core/check.h"
#include "core/files.h"
#include "tests/support/workspace.h"

namespace mantissa::test {
namespace {

class RecordCommands : public Workspace {
 protected:
  RecordCommands() {
    copy_fixture("records/model", "model");
    for (const std::string name : {"documents.jsonl", "chats.jsonl"}) copy_fixture("records/" + name, name);
  }

  static std::string new_model(const std::string& flags) {
    return "mantissa train --layers 1 --heads 2 --width 16 --context 48 --batch 3 --eval-tokens 100 "
           "--threads 1 " +
           flags;
  }

  // Enough for the cache, which little data does not use.
  void write_many(const std::string& name) const {
    const std::string text = sample_text(1200000);
    std::string lines;
    for (size_t at = 0, length = 1; at < text.size(); at += length = at % 901 + 1)
      lines += Json{{"text", text.substr(at, length)}}.dump() + "\n";
    write(name, lines);
  }

  std::string weights(const std::string& folder) const {
    return read_text(at(folder) / "model/model.safetensors");
  }

  const Json expected_ = read_json_object(fixture("records/expected.json"));
};

TEST_F(RecordCommands, EvalGivesWhatTransformersDoesOnEachRecordAlone) {
  const auto check = [&](const std::string& launcher, const std::string& flags, const char* key,
                         double tolerance) {
    const Json measured = run(launcher + "mantissa eval --model model --json --data " + flags).json();
    EXPECT_EQ(measured["tokens"], expected_[key]["tokens"]) << flags;
    EXPECT_NEAR(measured["loss"].get<double>(), expected_[key]["loss"].get<double>(), tolerance) << flags;
  };
  check("", "documents.jsonl", "documents", 1e-5);
  check("", "chats.jsonl", "chats", 1e-5);
  check("", "chats.jsonl --loss-on all", "whole_chats", 1e-5);
  check("", "chats.jsonl --kv-cache fp16", "chats", 2e-3);
  check(mpirun(3), "chats.jsonl", "chats", 1e-5);
  EXPECT_TRUE(mentions(run("mantissa eval --model model --data chats.jsonl").err, {"cut off 1 chat"}));
}

TEST_F(RecordCommands, EveryLayoutTrainsAlikeAndResumesExactly) {
  const std::string train =
      "mantissa train --init model --data chats.jsonl documents.jsonl --data-weights 2,1 --val-data "
      "chats.jsonl --precision fp32 --batch 3 "
      "--warmup 1 --min-lr 1e-3 --threads 1 --json ";
  EXPECT_NEAR(
      run(mpirun(2) + train + "--steps 0 --tensor-parallel 2 --out none").json()["val_loss"].get<double>(),
      expected_["chats"]["loss"].get<double>(), 1e-5);
  ASSERT_EQ(run(train + "--steps 6 --out whole").status, 0);
  ASSERT_EQ(run(train + "--steps 2 --out parts && " + train + "--steps 6 --out parts --resume").status, 0);
  EXPECT_TRUE(weights("parts") == weights("whole"));
  ASSERT_EQ(run(mpirun(4) + train +
                "--steps 6 --tensor-parallel 2 --shard full --recompute --micro-batch 1 --out spread")
                .status,
            0);
  EXPECT_TRUE(close(metrics("spread", "loss"), metrics("whole", "loss"), 1e-5));
  EXPECT_TRUE(
      run(train + "--steps 7 --out parts --resume --loss-on all").refused({"--loss-on was assistant"}));
}

TEST_F(RecordCommands, ARunShowsASampleAndItsModelsKeepTheirTemplates) {
  write("one.jsonl", R"({"prompt": "Who?\u001b", "completion": "Me."})");
  create_directories(at("model/additional_chat_templates"));
  copy_fixture("records/model", "plain");
  write("plain/tokenizer_config.json", "{}");
  write("model/chat_template.jinja",
        "{% for m in messages %}={{ m.content }}<|end|>{% endfor %}{{ '=' if add_generation_prompt }}");
  write("model/additional_chat_templates/tool_use.jinja", "tools");
  const std::string train = "mantissa train --data one.jsonl --val-data one.jsonl --steps 1 ";
  EXPECT_TRUE(mentions(run(train + "--init model --out run").err, {R"(=Who?\u001b<|end|>=«Me.<|end|>»)"}));
  ASSERT_EQ(run("mantissa quantize --model run/model --format int8 --out packed && mantissa export --model "
                "run/model --gguf f32 --out a.gguf")
                .status,
            0);
  for (const std::string name : {"chat_template.jinja", "additional_chat_templates/tool_use.jinja"})
    EXPECT_EQ(read_text(at("packed/" + name)), read_text(at("model/" + name)));
  EXPECT_TRUE(mentions(read_text(at("a.gguf")), {"tokenizer.chat_template.tool_use"}));
  EXPECT_TRUE(mentions(run(train + "--init plain --out other").err, {"no chat template", "«Me.<|end|>»"}));
  EXPECT_TRUE(mentions(read_text(at("other/model/chat_template.jinja")), {"Assistant:"}));
}

TEST_F(RecordCommands, GenerateAnswersAsTransformersDoes) {
  const std::string chat = "mantissa generate --model model --chat --system a --temperature 0 --tokens 6 ";
  const Json answer = run(chat + "--prompt 'The fox?' --json").json();
  EXPECT_EQ(answer["prompt_ids"], expected_["prompt_ids"]);
  EXPECT_EQ(answer["ids"], expected_["answer_ids"]);
  write("model/generation_config.json", Json{{"eos_token_id", {0, expected_["answer_ids"][0]}}}.dump());
  EXPECT_EQ(run(chat + "--prompt 'The fox?' --json").json()["ids"], Json::array());
}

TEST_F(RecordCommands, AByteModelLearnsToHoldAConversation) {
  const auto chat = [](const char* question, const char* answer) {
    return Json{{"messages",
                 {{{"role", "user"}, {"content", question}},
                  {{"role", "assistant"}, {"content", answer}},
                  {{"role", "user"}, {"content", "?"}},
                  {{"role", "assistant"}, {"content", question}}}}}
               .dump() +
           "\n";
  };
  write("two.jsonl", chat("a", "yes") + chat("b", "no"));
  ASSERT_EQ(run("mantissa train --data two.jsonl --val-data two.jsonl --layers 1 --width 32 --context 64 "
                "--batch 2 --steps 300 --lr 5e-3 "
                "--warmup 20 --precision fp32 --threads 1 --out run")
                .status,
            0);
  EXPECT_EQ(
      run(R"(printf 'b\r\n\n%099d\n?\n' 0 | mantissa generate --model run/model --chat --temperature 0 --tokens 9)")
          .out,
      "no\nb\n");
  EXPECT_EQ(run("mantissa generate --model run/model --chat --prompt a --temperature 0").out, "yes");
}

TEST_F(RecordCommands, ANewModelTakesATokenizerAndEpochs) {
  write("rows.bin", std::string(2 * (48 * 11), '\0'));
  EXPECT_EQ(run(new_model("--data rows.bin --val-data rows.bin --epochs 2.5 --json")).json()["steps"], 9)
      << "10 windows, 3 in a step";
  const std::string train =
      new_model("--data documents.jsonl --val-data documents.jsonl --tokenizer model --epochs 1 --out run ");
  ASSERT_EQ(run(train + "&& mantissa train --config run/config.textproto --threads 1 --out again").status, 0);
  EXPECT_TRUE(weights("again") == weights("run"));
  const Json config = read_json_object(at("run/model/config.json"));
  EXPECT_EQ(config["vocab_size"], 400);
  EXPECT_EQ(config["eos_token_id"], 0);
  const std::string eval = "mantissa eval --data chats.jsonl --json --model run/";
  EXPECT_EQ(run(eval + "checkpoints/step-*").json(), run(eval + "model").json());
  EXPECT_TRUE(run(new_model("--data chats.jsonl --epochs 1 --steps 3")).refused({"--epochs", "--steps"}));
  EXPECT_TRUE(
      run(new_model("--data chats.jsonl --tokenizer model --vocab 300")).refused({"--vocab 300", "400"}));
  EXPECT_TRUE(run(new_model("--data chats.jsonl --data-weights 1,2"))
                  .refused({"--data-weights has 2 weights", "1 path"}));
}

TEST_F(RecordCommands, AConfigOfVersionTwoOpensWhole) {
  copy_fixture("v2/config.textproto", "config.textproto");
  ASSERT_EQ(run("mantissa train --config config.textproto --out run").status, 0);
  // The run's own config goes on with the defaults of newer fields.
  EXPECT_TRUE(
      run(R"(sed "s|$(pwd -P)/||" run/config.textproto)").out.starts_with(read_text(at("config.textproto"))));
}

TEST_F(RecordCommands, RanksFillTheCacheTogetherAndLaterRunsReadIt) {
  write_many("many.jsonl");
  const std::string eval = "mantissa eval --model model --data many.jsonl --eval-tokens 300 --json ";
  const auto entry_in = [&](const std::string& folder) {
    const std::vector<std::filesystem::path> entries = entries_of(at(folder));
    EXPECT_EQ(entries.size(), 1);
    return entries.at(0);
  };
  const Outcome first = run(eval + "--threads 1");
  EXPECT_TRUE(mentions(first.err, {"later runs"}));
  ASSERT_EQ(run(mpirun(3) + eval + "--threads 2 --cache-dir shared").status, 0);
  EXPECT_TRUE(read_text(entry_in("shared")) == read_text(entry_in(".cache/mantissa")));
  const Outcome second = run(eval);
  EXPECT_FALSE(mentions(second.err, {"later runs"}));
  EXPECT_EQ(second.json()["tokens"], first.json()["tokens"]);

  resize_file(entry_in("shared"), 1000);
  EXPECT_EQ(run(eval + "--threads 1 --cache-dir shared").json(), first.json());
  const Outcome uncached = run(eval + "--threads 1 --cache-dir many.jsonl/below");
  EXPECT_TRUE(mentions(uncached.err, {"tokenise again"}));
  EXPECT_EQ(uncached.json(), first.json());
  EXPECT_NE(run("sed -i s/cat/dog/g many.jsonl && " + eval + "--threads 1").json(), first.json());
  EXPECT_TRUE(run(R"(sed -i '2000s/text/name/' many.jsonl && )" + mpirun(2) + eval)
                  .refused({"line 2000", "no field"}));
}

TEST_F(RecordCommands, ARunOfTheFirstReleaseGoesOnReadingRecordsAsText) {
  const std::string train = new_model("--data chats.jsonl --val-data chats.jsonl --min-lr 1e-3 --warmup 0 ");
  ASSERT_EQ(run(train + "--data-format text --steps 6 --out whole && " + train +
                "--data-format text --steps 2 --out old")
                .status,
            0);
  ASSERT_EQ(run("sed -i '/data_format/d; s/^version: 2/version: 1/' old/config.textproto && rm "
                "old/history.json && cp old/config.textproto first.textproto")
                .status,
            0);
  EXPECT_TRUE(mentions(run(train + "--steps 4 --out old --resume").err, {"as the first release did"}));
  ASSERT_EQ(
      run(train +
          "--steps 6 --out old --resume && mantissa train --config first.textproto --steps 6 --out repeated")
          .status,
      0);
  EXPECT_TRUE(weights("old") == weights("whole"));
  EXPECT_TRUE(weights("repeated") == weights("whole"));
  EXPECT_TRUE(mentions(run("mantissa train --config first.textproto --data chats.jsonl --out new").err,
                       {"records packed"}));
}

TEST_F(RecordCommands, TheOtherCommandsTakeRecordsAndNoteIdleFlags) {
  ASSERT_EQ(run("mantissa tokenize --model model --data documents.jsonl --out ids.bin").status, 0);
  const std::string eval = "mantissa eval --model model --json --data ";
  EXPECT_EQ(run(eval + "ids.bin").json(), run(eval + "documents.jsonl --documents joined").json());
  EXPECT_NEAR(run(eval + "ids.bin --documents apart").json()["loss"].get<double>(),
              expected_["documents"]["loss"].get<double>(), 1e-5);
  const std::string quantize = "mantissa quantize --model model --format int8 --method gptq --data ";
  ASSERT_EQ(run(quantize + "ids.bin --out a && " + quantize + "documents.jsonl --out b").status, 0);
  EXPECT_TRUE(read_text(at("a/model.safetensors")) == read_text(at("b/model.safetensors")));
  EXPECT_LT(run("mantissa probe --model model --data chats.jsonl --precisions mxfp8 --json")
                .json()["results"][0]["gradient_cosine"]
                .get<double>(),
            1);
  EXPECT_TRUE(
      mentions(run(eval + "ids.bin --text-field a --token-bytes 2 --loss-on all").err,
               {"--text-field has no effect", "--token-bytes has no effect", "--loss-on has no effect"}));
  EXPECT_TRUE(mentions(run("sed -i 1s/assistant/asistant/ chats.jsonl && " + eval + "chats.jsonl").err,
                       {"1 message with an unusual role"}));
  write("table.csv", "day,price\n1," + std::string(999, '7'));
  EXPECT_TRUE(
      mentions(run(new_model("--data table.csv --steps 1")).err, {"byte for byte", R"("day", "price")"}));
}

}  // namespace
}  // namespace mantissa::test
