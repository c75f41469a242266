#include "data/corpus.h"
#include "tests/support/workspace.h"
#include "tokenizer/tokenizer.h"

namespace mantissa::test {
namespace {

// Follows a model with a tokenizer through fine-tuning to a packed model.
class Deployment : public Workspace {
 protected:
  Deployment() {
    write("text.txt", sample_text(6000));
    write("held.txt", sample_text(600));
    run("mantissa train --arch qwen2 --layers 1 --heads 2 --width 32 --context 16 --vocab 420 --steps 0 "
        "--data text.txt --json --out base")
        .json();
    write("base/model/tokenizer.json", read_text(fixture("tokenizers/qwen2.json")));
  }

  Outcome tune(const std::string& flags, const std::string& launcher = "") const {
    return run(launcher +
               "mantissa train --init base/model --data text.txt --val-data held.txt --steps 6 --warmup 0 "
               "--lr 1e-2 --min-lr 1e-2 --batch 4 --json " +
               flags);
  }

  double loss(const std::string& flags) const {
    return run("mantissa eval --data held.txt --json --model " + flags).json()["loss"];
  }
};

TEST_F(Deployment, TokenizeWritesWhatTrainingReadsFromText) {
  const std::string text = sample_text(500) + "\xFF\r\n한";
  write_gzip("odd.txt.gz", text);
  const std::vector<int32_t> expected = Tokenizer::of_folder(at("base/model")).encode(text);
  EXPECT_EQ(
      run("mantissa tokenize --model base/model --data odd.txt.gz --out ids.bin --json").json()["tokens"],
      expected.size());
  EXPECT_EQ(file_size(at("ids.bin")), 1024 + 2 * expected.size());
  std::vector<int32_t> found(expected.size());
  Corpus({at("ids.bin")}, {420}).read(0, found);
  EXPECT_EQ(found, expected);
  const std::string eval = "mantissa eval --model base/model --json --data ";
  EXPECT_EQ(run(eval + "ids.bin").json(), run(eval + "odd.txt.gz").json());

  Json large = read_json_object(at("base/model/tokenizer.json"));
  large["added_tokens"].push_back({{"id", 70000}, {"content", "한"}});
  write("base/model/tokenizer.json", large.dump());
  run("mantissa tokenize --model base/model --data odd.txt.gz --out ids.bin --json").json();
  const Corpus wide({at("ids.bin")}, {70001});
  wide.read(wide.size() - 1, std::span(found).first(1));
  EXPECT_EQ(found[0], 70000);
  EXPECT_TRUE(run("mantissa tokenize --model base/model --data text.txt --out text.txt").refused({".bin"}));
}

TEST(TokenFiles, VersionOneStillOpens) {
  const std::vector<int32_t> expected = read_json_object(fixture("tokenizers/expected.json"))["gpt2"][0];
  std::vector<int32_t> found(expected.size());
  Corpus({fixture("v1/tokens/text.bin")}, {400}).read(0, found);
  EXPECT_EQ(found, expected);
}

TEST_F(Deployment, GeneratePrintsThePromptAndItsContinuationOnly) {
  const std::string generate = "mantissa generate --model base/model --tokens 5 ";
  for (const std::string prompt : {"the 한", "--x=1", ""}) {
    const std::string flags = "--prompt='" + prompt + "'";
    const std::vector<int32_t> ids = run(generate + flags + " --json").json()["ids"];
    EXPECT_EQ(ids.size(), 5);
    EXPECT_EQ(run(generate + flags).out, prompt + Tokenizer::of_folder(at("base/model")).decode(ids));
  }
  EXPECT_EQ(run(mpirun(2) + generate + "--prompt a --top-k 1").out,
            run(generate + "--prompt a --temperature 0").out);
  EXPECT_TRUE(run(generate + "--prompt 12345678901234567").refused({"17 tokens", "16"}));
  EXPECT_TRUE(run(generate + "--top-p 0").refused({"--top-p"}));
  EXPECT_TRUE(run(generate + "--kv-cache int3").refused({"int3", "kivi2"}));
  EXPECT_TRUE(run("ln -sf gone base/model/tokenizer.json; " + generate).refused({"tokenizer.json"}));
}

TEST_F(Deployment, AShardedQatRunExportsWithItsValidationLoss) {
  const double validated =
      tune("--precision qat-int4 --group-size 16 --qat-start 3 --shard full --out run", mpirun(2))
          .json()["val_loss"];
  const Json report =
      run("mantissa quantize --model run/model --format int4 --method rtn --out packed --json").json();
  EXPECT_EQ(report["notes"],
            Json::array({"vLLM has Marlin kernels only for whole rows and for groups of 32, 64 or 128"}));
  EXPECT_EQ(report["bits_per_weight"], 6);
  EXPECT_NEAR(loss("packed"), validated, 1e-6);
  EXPECT_NEAR(loss("packed --kv-cache fp8"), validated, 0.05);
  EXPECT_TRUE(mentions(run("mantissa quantize --model run/model --format nf4 --out other").err,
                       {"not the values that its QAT", "only Mantissa"}));
}

TEST_F(Deployment, QloraResumesAndItsAdapterMerges) {
  const std::string qlora = "--qlora --lora 4 --precision fp32 ";
  const double validated = tune(qlora + "--out run").json()["val_loss"];
  EXPECT_LT(validated, loss("base/model") - 0.02);
  EXPECT_NEAR(loss("run/model"), validated, 1e-5);
  run("mantissa quantize --model base/model --format nf4-dq --out nf4 --json").json();
  EXPECT_NEAR(loss("nf4 --adapter run/adapter"), validated, 1e-5);
  run("mantissa merge --model base/model --adapter run/adapter --out merged");
  EXPECT_NEAR(loss("merged"), loss("base/model --adapter run/adapter"), 1e-5);

  EXPECT_TRUE(run("mantissa generate --model run/model --adapter run/adapter").refused({"merged"}));
  EXPECT_TRUE(run("mantissa generate --model run").refused({"run/model"}));

  tune(qlora + "--out broken --steps 3").json();
  EXPECT_TRUE(tune("--lora 4 --precision fp32 --out broken --resume").refused({"--qlora"}));
  EXPECT_EQ(tune(qlora + "--out broken --resume").json()["val_loss"], validated);
  EXPECT_EQ(tune("--init nf4 --lora 4 --precision fp32 --out from-packed").json()["val_loss"], validated);
}

TEST_F(Deployment, WhatDoesNotGoTogetherIsRefusedWithWhatWould) {
  const std::string quantize = "mantissa quantize --model base/model --out out ";
  for (const auto& [flags, words] : std::vector<std::pair<std::string, Words>>{
           {"", {"--format", "int4"}},
           {"--format bf16", {"bf16", "int8"}},
           {"--format e2m1", {"scaled", "nvfp4"}},
           {"--format int4 --method gptq", {"--data", "rtn"}},
           {"--format fp8 --activation-scale static", {"--data"}},
           {"--format int4 --method smoothquant --data text.txt", {"int8", "gptq"}},
           {"--format nf4 --method atom --data text.txt", {"--format int4"}},

           {"--format fp8 --asymmetric", {"int4"}},
           {"--format int4 --exclude 'block.*'", {"block.*"}},
           {"--format int4 --out base/model/", {"not empty"}}}) {
    EXPECT_TRUE(run(quantize + flags).refused(words)) << flags;
  }
  EXPECT_TRUE(run("ulimit -f 20; " + quantize + "--format int4").refused({"model.safetensors"}));
  EXPECT_FALSE(exists(at("out")));

  EXPECT_TRUE(mentions(run(quantize + "--format int4 --method gptq --data held.txt").out,
                       {"blocks.0.mlp_out", "output error", "bits per weight"}));
  EXPECT_TRUE(run("mantissa quantize --model out --format int8 --out again").refused({"quantised already"}));
  EXPECT_TRUE(tune("--init out --out run").refused({"quantised", "--lora"}));
  EXPECT_TRUE(tune("--lora 2 --precision qat-int4 --out run").refused({"--qlora"}));
  EXPECT_TRUE(tune("--out base --resume --allow-changes").refused({"overwrite"}));
}

TEST_F(Deployment, TheQatRecipeExportsWhatItTrained) {
  const Outcome outcome = run("fine_tune_qat base/model text.txt out 4");
  ASSERT_TRUE(mentions(outcome.out, {"validation loss "})) << outcome.err;
  EXPECT_LT(loss("out"), loss("base/model"));
  EXPECT_TRUE(mentions(read_text(at("out/config.json")), {"pack-quantized"}));
}

}  // namespace
}  // namespace mantissa::test
