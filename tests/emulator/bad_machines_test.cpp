// What users are told when their machine or its libraries are not right.
#include "core/check.h"
#include "tests/support/workspace.h"

namespace mantissa::test {
namespace {

class BadMachineProgram : public Workspace {
 protected:
  Outcome train(const std::string& prefix, const std::string& flags = "") const {
    write("text.txt", sample_text(3000));
    return run(
        "timeout -s KILL 60 env " + prefix +
        " mantissa train --layers 1 --heads 2 --width 32 --context 16 --batch 4 --steps 2 --data text.txt " +
        flags);
  }
};

TEST_F(BadMachineProgram, WithoutAGpuCudaIsRefusedAndAutoTakesTheCpu) {
  for (const auto& [machine, reason] : {std::pair{"EMULATED_DRIVER=0", "no NVIDIA driver"},
                                        {"EMULATED_DRIVER=12040", "driver is for CUDA 12.4"},
                                        {"EMULATED_GPUS=0", "CUDA_VISIBLE_DEVICES"},
                                        {"EMULATED_SM=75", "sm_80"}}) {
    EXPECT_TRUE(train(machine, "--device cuda").refused({"no CUDA device", reason, "--device cpu"}));
    const Outcome outcome = train(machine, "--json");
    EXPECT_EQ(outcome.json()["device"], "cpu");
    EXPECT_TRUE(mentions(outcome.err, {"CPU", reason}));
  }
}

TEST_F(BadMachineProgram, MoreRanksThanGpusAreRefusedUnlessTheyMayShare) {
  EXPECT_TRUE(train("EMULATED_GPUS=2 " + mpirun(3)).refused({"3 ranks", "2 GPUs"}));
  EXPECT_EQ(train("EMULATED_GPUS=1 MANTISSA_CUDA_SHARE_GPU=1 " + mpirun(2), "--json").json()["device"],
            "cuda");
}

TEST_F(BadMachineProgram, AMissingOrOldLibraryIsNamedBeforeAnythingIsWritten) {
  for (const auto& [fault, words] : std::initializer_list<std::pair<std::string, Words>>{
           {"libcublasLt.so.13", {"cuBLASLt cannot be loaded", "nvidia-cublas"}},
           {"libcudnn.so.9", {"cuDNN cannot be loaded", "nvidia-cudnn"}},
           {"libnvrtc.so.13", {"libnvrtc", "nvidia-cuda-nvrtc"}},
           {"cudnn-in-part", {"cuDNN", "only in part"}},
           {"libnccl.so.2", {"NCCL cannot be loaded", "nvidia-nccl"}},
           {"cublaslt-old", {"cuBLASLt 12.8.4", "too old", "13.0"}},
           {"cudnn-old", {"cuDNN 9.1.0", "too old", "9.16"}},
           {"nccl-old", {"NCCL 2.18.5", "too old", "2.27"}},
           {"no-kernel-image", {"MANTISSA_CUDA_ARCHITECTURES=90"}}}) {
    const std::string launcher =
        fault.find("nccl") != std::string::npos ? mpirun(1) : "";  // which is slow to fail
    EXPECT_TRUE(train(fmt::format("EMULATED_FAULT={} {}", fault, launcher), "--out run").refused(words));
    EXPECT_FALSE(exists(at("run"))) << fault;
  }
  EXPECT_EQ(train("EMULATED_FAULT=libnccl.so.2").status, 0) << "a lone process needs no NCCL";
}

TEST_F(BadMachineProgram, AGraphThatIsRefusedChangesNoResult) {
  const Outcome replayed = train(mpirun(1), "--steps 4 --eval-tokens 1 --out replayed");
  const Outcome refused = train("EMULATED_FAULT=no-capture", "--steps 4 --eval-tokens 1 --out refused");
  const Outcome plain = train("", "--steps 4 --eval-tokens 1 --no-cuda-graph --out plain");
  EXPECT_TRUE(mentions(replayed.err, {"2 steps replayed as a CUDA graph"}));
  EXPECT_TRUE(mentions(refused.err, {"0 steps replayed", "cudaStreamEndCapture"}));
  EXPECT_EQ(plain.err.find("CUDA graph"), std::string::npos);
  EXPECT_EQ(metrics("replayed", "loss"), metrics("plain", "loss"));
  EXPECT_EQ(metrics("refused", "loss"), metrics("plain", "loss"));
  const Outcome full = train("EMULATED_FAULT=no-graph-memory", "--steps 4 --eval-tokens 1 --out full");
  EXPECT_TRUE(mentions(full.err, {"0 steps replayed", "cudaGraphUpload"}));
  EXPECT_EQ(metrics("full", "loss"), metrics("plain", "loss"));
}

TEST_F(BadMachineProgram, ALibraryThatGivesWrongResultsIsNeverTrainedOn) {
  EXPECT_TRUE(
      train("EMULATED_FAULT=cublaslt-wrong", "--out run").refused({"BF16 on cuBLASLt", "self-check"}));
  EXPECT_TRUE(metrics("run", "loss").empty());
  EXPECT_TRUE(train("EMULATED_FAULT=cudnn-wrong").refused({"cuDNN's attention", "self-check"}));
  EXPECT_TRUE(train("EMULATED_FAULT=cublaslt-no-algorithm").refused({"no algorithm", "--precision"}));
  const Outcome doctor = run("EMULATED_FAULT=cublaslt-wrong mantissa doctor");
  EXPECT_EQ(doctor.status, 1);
  EXPECT_TRUE(mentions(doctor.out + doctor.err, {"emulated sm_90", "self-check"}));
}

TEST_F(BadMachineProgram, OurAttentionServesWhatCudnnRefuses) {
  const Outcome outcome = train("EMULATED_FAULT=cudnn-refuses", "--json");
  EXPECT_TRUE(mentions(outcome.err, {"our kernel"}));
  EXPECT_NEAR(outcome.json()["val_loss"].get<double>(), train("", "--json").json()["val_loss"].get<double>(),
              1e-3);
}

TEST_F(BadMachineProgram, AFullGpuSaysWhatWasAskedAndWhatHelps) {
  EXPECT_TRUE(train("EMULATED_MEMORY_MIB=100", "--width 2048 --heads 16").refused({"memory", "MiB"}));
  EXPECT_TRUE(
      train("EMULATED_MEMORY_MIB=48").refused({"out of GPU memory", "asked for", "free", "--micro-batch"}));
}

TEST_F(BadMachineProgram, AStalledOrBrokenCollectiveEndsTheJob) {
  EXPECT_TRUE(train("EMULATED_FAULT=nccl-stalls " + mpirun(2), "--steps 50 --timeout 2")
                  .refused({"timed out after 2 s", "--timeout"}));
  EXPECT_TRUE(train("EMULATED_FAULT=nccl-fails " + mpirun(2), "--steps 50")
                  .refused({"rank 1", "NCCL failed", "network error"}));
}

}  // namespace
}  // namespace mantissa::test
