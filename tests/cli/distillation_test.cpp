#include "autograd/ops.h"
#include "tests/support/fixture_models.h"
#include "tests/support/gradient_check.h"
#include "tests/support/tiny_runs.h"

namespace mantissa::test {
namespace {

class Distillation : public TinyRuns {
 protected:
  void train_teacher(const std::string& flags = "") {
    succeed(tiny("--steps 40 --lr 1e-2 --precision fp32 --out teacher " + flags));
  }

  Json judged(const std::string& model, const std::string& flags = "") const {
    return succeed(fmt::format("mantissa eval --json --model {} --reference teacher/model --data text.txt {}",
                               model, flags))
        .json();
  }

  static std::string distil(const std::string& flags) {
    return "mantissa train --teacher teacher/model --data text.txt --batch 4 --warmup 2 --threads 1 " + flags;
  }
};

TEST_F(Distillation, EvalGivesTheDivergenceOfTheWholeLogits) {
  std::string ids;
  const Batch batch = recorded_batch(0).slice(0, 1);
  for (const int32_t id : batch.inputs.ints()) ids += {static_cast<char>(id), '\0'};
  write("ids.bin", ids + std::string(2, '\0'));
  const Doubles ours = doubles(log_softmax((*load_model(fixture("qwen3")))(batch.inputs)).value());
  const Doubles theirs = doubles(log_softmax((*load_model(fixture("gemma3")))(batch.inputs)).value());
  double kl = 0, agreeing = 0;
  for (size_t at = 0; at < ours.size(); ++at) kl += std::exp(theirs[at]) * (theirs[at] - ours[at]) / 12;
  for (int64_t first = 0; first < 480; first += 40) {
    const auto top = [&](const Doubles& all) {
      return std::max_element(all.begin() + first, all.begin() + first + 40) - all.begin();
    };
    agreeing += top(ours) == top(theirs) ? 1.0 / 12 : 0;
  }
  const std::string command =
      fmt::format("mantissa eval --json --token-bytes 2 --data ids.bin --model {}", fixture("qwen3"));
  for (const std::string& launcher : {std::string(), mpirun(2)}) {
    const Json found =
        succeed(fmt::format("{}{} --reference {}", launcher, command, fixture("gemma3"))).json();
    EXPECT_NEAR(found["kl"].get<double>(), kl, 1e-5);
    EXPECT_NEAR(found["top1_agreement"].get<double>(), agreeing, 1e-9);
    EXPECT_NEAR(found["loss"].get<double>(), succeed(command).json()["loss"].get<double>(), 1e-6);
  }
}

TEST_F(Distillation, ANewModelApproachesItsTeacherInAnyLayout) {
  train_teacher();
  const std::string student =
      tiny("--arch qwen3 --teacher teacher/model --precision fp32 --lr 1e-2 --steps 30 --val-data text.txt ");
  const double val_loss = succeed(student + "--out alone --json").json()["val_loss"];
  const Doubles losses = metrics("alone", "loss");
  EXPECT_LT(losses.back(), losses[0] / 4);
  EXPECT_NEAR(judged("alone/model")["kl"].get<double>(), val_loss, 1e-5);
  for (const char* layout : {"--shard full --micro-batch 1", "--tensor-parallel 2 --recompute"}) {
    succeed("rm -rf spread; " + mpirun(2) + student + "--out spread " + layout);
    EXPECT_TRUE(close(metrics("spread", "loss"), losses, 1e-3)) << layout;
  }
}

TEST_F(Distillation, QatStartsAtThePackedModelAndEndsAtTheOneThatItPacks) {
  // A trained model is so sure of this text that rounding would change nothing.
  Transformer teacher({.layers = 1, .heads = 2, .width = 64, .context = 16});
  randomize(teacher, 0.2F);
  create_directory(at("teacher"));
  save_model(teacher, at("teacher/model"));
  for (const auto& [format, launcher, layout] : std::initializer_list<std::array<std::string, 3>>{
           {"int4 --group-size 32 --asymmetric", mpirun(2), "--tensor-parallel 2"}, {"nvfp4", "", ""}}) {
    const std::string flags =
        fmt::format("--init packed --precision qat-{} {} --lr 1e-3 --val-data text.txt ",
                    format.substr(0, format.find(' ')), layout);
    succeed("rm -rf packed idle run again tuned middle");
    const Json packed = succeed(
                            "mantissa quantize --json --model teacher/model --method gptq --data text.txt "
                            "--out packed --format " +
                            format)
                            .json();
    const double before = judged("packed")["kl"];
    EXPECT_NEAR(packed["kl"].get<double>(), before, 1e-6);
    const std::string command = fmt::format("{}{}", launcher, distil(flags));
    succeed(command + "--steps 0 --out idle && mantissa quantize --model idle/model --out again");
    EXPECT_NEAR(judged("again")["kl"].get<double>(), before, 1e-7) << format;
    const double val_loss = succeed(command + "--steps 30 --json --out run").json()["val_loss"];
    succeed(
        "mantissa quantize --model run/model --out tuned && mantissa quantize --model "
        "run/checkpoints/step-00000030 --out middle");
    EXPECT_TRUE(same_files("tuned", "middle"));
    EXPECT_LT(judged("tuned")["kl"].get<double>(), before) << format;
    EXPECT_NEAR(judged("tuned")["kl"].get<double>(), val_loss, 0.1 * val_loss) << format;
  }
}

TEST_F(Distillation, AnotherVocabularyOrTeacherIsRefused) {
  for (const char* style : {"gpt2", "qwen2"}) {
    write(fmt::format("{}/tokenizer.json", style),
          read_text(fixture(fmt::format("tokenizers/{}.json", style))));
    succeed(tiny(fmt::format("--steps 1 --vocab 400 --tokenizer {0} --out {0}-run", style)));
  }
  EXPECT_TRUE(
      run(tiny("--teacher gpt2-run/model")).refused({"--teacher", "would read bytes", "--tokenizer"}));
  EXPECT_TRUE(
      run(tiny("--teacher gpt2-run/model --tokenizer gpt2 --vocab 401")).refused({"vocabulary of 400"}));
  succeed(tiny("--steps 1 --vocab 448 --tokenizer gpt2 --out padded") + " && " +
          tiny("--steps 1 --teacher padded/model --tokenizer padded/model --out student") +
          " && mantissa train --config student/config.textproto --out again");
  EXPECT_TRUE(run("rm again/model/tokenizer.json; mantissa eval --model again/model --reference padded/model "
                  "--data text.txt")
                  .refused({"only one"}));
  EXPECT_TRUE(
      run(tiny("--teacher gpt2-run/model --vocab 400 --tokenizer qwen2")).refused({"another vocabulary"}));
  EXPECT_TRUE(run("mantissa eval --model qwen2-run/model --reference gpt2-run/model --data text.txt")
                  .refused({"--reference", "another vocabulary"}));
  EXPECT_TRUE(run(tiny("--teacher gpt2-run/model --vocab 400 --tokenizer gpt2 --context 17"))
                  .refused({"context of only 16"}));
  EXPECT_TRUE(run(tiny("--steps 2 --vocab 400 --tokenizer gpt2 --out gpt2-run --resume --teacher "
                       "gpt2-run/checkpoints/step-00000001"))
                  .refused({"--teacher"}));
}

TEST_F(Distillation, AWindowThatNoLayerHasIsNoted) {
  EXPECT_TRUE(mentions(succeed(tiny("--arch smollm3 --sliding-window 4 --steps 1 --out run")).err,
                       {"--sliding-window has no effect"}));
}

TEST_F(Distillation, VersionTwoOfAFolderKeepsItsScales) {
  succeed(fmt::format("mantissa quantize --model {} --out packed", fixture("v2/qat")));
  EXPECT_NEAR(loss_of(*load_model(at("packed")), recorded_batch(0)),
              read_json_object(fixture("packed/expected.json"))["gptq"].get<double>(), 2e-5);
  remove(copy_fixture("v2/qat", "model") / "mantissa_qat.scales");
  EXPECT_TRUE(run("mantissa quantize --model model --out other").refused({"mantissa_qat.scales"}));
}

}  // namespace
}  // namespace mantissa::test
