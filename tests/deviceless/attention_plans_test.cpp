#include <cuda_runtime_api.h>
#include <dlfcn.h>
#include <gtest/gtest.h>

#include <array>

#include "core/check.h"
#include "core/cuda/library.h"
#include "kernels/cuda/cudnn_plan.h"

namespace mantissa::cuda {
namespace {

constexpr int64_t kMiB = 1 << 20;

struct Model {
  int capability, multiprocessors, shared_bytes;
};

// An A100, an RTX 4090, an H100, a B200 and an RTX 5090.
constexpr Model kAmpere{80, 108, 166912};
constexpr Model kHopper{90, 132, 232448};
constexpr std::array kModels{kAmpere, Model{89, 128, 101376}, kHopper, Model{100, 148, 232448},
                             Model{120, 170, 101376}};

// cuDNN requires every device property. The ones that `Model` does not give are an H100's.
CudnnTarget target_of(const Model& model) {
  return {model.capability, fmt::format(R"({{
    "deviceVer": {}, "multiProcessorCount": {}, "maxSharedMemoryPerBlockOptin": {}, "warpSize": 32,
    "maxGridSize": [2147483647, 65535, 65535], "maxBlockSize": [1024, 1024, 64], "regsPerBlock": 65536,
    "maxRegistersPerSM": 65536, "maxSharedMemoryPerBlock": 49152, "reservedSharedMemoryPerBlock": 1024,
    "maxCtasPerSM": 32, "maxThreadsPerBlock": 1024, "maxThreadsPerSM": 2048, "pciDeviceId": 0,
    "isTccDriver": 0, "supportCoopLaunch": 1, "totalGlobalMem": 85000000000, "smClockRateKHz": 1980000,
    "memClockRateKHz": 2619000, "l2CacheSize": 52428800, "cudaDeviceId": 0, "driverVer": 13000,
    "deviceName": "absent"}})",
                                        10 * model.capability, model.multiprocessors, model.shared_bytes)};
}

class Plans : public testing::Test {
 protected:
  void SetUp() override {
    // Load the empty driver first, so that cuDNN gets it as libcuda.so.1 even if a real driver is installed.
    ASSERT_NE(dlopen(MANTISSA_EMPTY_DRIVER, RTLD_NOW), nullptr) << dlerror();
    for (const std::string& file :
         {fmt::format("libnvrtc.so.{}", CUDART_VERSION / 1000), std::string("libcudnn.so.9")}) {
      if (open_library(file) == nullptr) GTEST_SKIP() << dlerror();
    }
  }
};

TEST_F(Plans, ASmallCaseCompiles) {
  const CudnnGraph plan = plan_attention({2, 33, 4, 4, 32, DType::fp16, false, false}, target_of(kHopper));
  EXPECT_TRUE(plan.run) << plan.refusal;
}

TEST_F(Plans, AShapeThatCudnnDoesNotTakeIsRefusedWithItsReason) {
  const CudnnGraph plan = plan_attention({2, 1024, 4, 4, 512, DType::bf16, true, true}, target_of(kHopper));
  EXPECT_FALSE(plan.run);
  EXPECT_NE(plan.refusal.find("hidden_dim"), std::string::npos) << plan.refusal;
}

// One sample's scores take 768 MiB, and the size of one key head's softmax statistics is not a multiple of
// 16 bytes.
TEST_F(Plans, AnOddLengthIsSplitWhereItsStatisticsStayAligned) {
  const CudnnGraph plan =
      plan_attention({2, 4095, 24, 12, 64, DType::bf16, true, true}, target_of(kHopper), 220 * kMiB);
  ASSERT_TRUE(plan.run) << plan.refusal;
  EXPECT_EQ(plan.piece.batch, 1);
  EXPECT_EQ(plan.piece.key_heads, 2) << "three would fit, but leave the next piece unaligned";
  EXPECT_LE(plan.workspace_bytes, 220 * kMiB);
}

class PlansFor : public Plans, public testing::WithParamInterface<Model> {
 protected:
  void SetUp() override {
    Plans::SetUp();
    if (IsSkipped() || HasFailure() || target_.capability < 100) return;
    const Library& installed = Library::cudnn(kHopper.capability);
    if (installed.version_number >= 91801) return;
    ASSERT_THROW(plan_attention(shortest_trial(kLlama), target_), Error);
    GTEST_SKIP() << "Blackwell needs cuDNN 9.18.1, and this is " << installed.version;
  }

  CudnnGraph plan_with_its_trial(const AttentionCase& c) const {
    CudnnGraph plan = plan_attention(c, target_);
    EXPECT_TRUE(plan.run) << plan.refusal;
    EXPECT_TRUE(plan.engine.starts_with("eng")) << plan.engine;
    const AttentionTrial trial = plan_trial(c, plan, target_);
    EXPECT_EQ(trial.graph.engine, plan.engine);
    EXPECT_LT(trial.c.tokens, c.tokens);
    return plan;
  }

  static constexpr AttentionCase kLlama{8, 2048, 12, 2, 128, DType::bf16, true, false};
  CudnnTarget target_ = target_of(GetParam());
};

INSTANTIATE_TEST_SUITE_P(Every, PlansFor, testing::ValuesIn(kModels),
                         [](const auto& info) { return fmt::format("sm_{}", info.param.capability); });

// On Blackwell, cuDNN would by default pick a different engine for the short self-check case than for the
// real one.
TEST_P(PlansFor, ForwardAndItsTrialShareAnEngine) {
  EXPECT_LT(plan_with_its_trial(kLlama).workspace_bytes, kMiB);
}

TEST_P(PlansFor, PackedDocumentsCompileExceptForBackwardOnSm100) {
  AttentionCase c{2, 1001, 12, 2, 64, DType::bf16, true, false, {}, true};
  EXPECT_TRUE(plan_attention(c, target_).run);
  c.backward = true;
  const CudnnGraph backward = plan_attention(c, target_);
  EXPECT_TRUE(backward.run || target_.capability == 100) << backward.refusal;
}

TEST_P(PlansFor, AWindowCompilesInBothDirections) {
  for (const bool backward : {false, true}) {
    const CudnnGraph plan =
        plan_attention({2, 2048, 8, 2, 128, DType::bf16, true, backward, {}, false, 512}, target_);
    EXPECT_TRUE(plan.run) << plan.refusal;
  }
}

// One sample's scores take exactly the workspace limit, so only the size that cuDNN reports shows that a
// sample does not fit.
TEST_P(PlansFor, BackwardIsSplitOnlyAsItsWorkspaceDemands) {
  constexpr AttentionCase kLong{2, 4096, 32, 8, 128, DType::bf16, true, true};
  const CudnnGraph plan = plan_with_its_trial(kLong);
  const bool keeps_scores = target_.capability != 100;
  EXPECT_EQ(plan.piece.batch, keeps_scores ? 1 : 2);
  EXPECT_EQ(plan.piece.key_heads, keeps_scores ? 4 : 8);
  EXPECT_LE(plan.workspace_bytes, kAttentionWorkspaceLimit);
  EXPECT_NEAR(
      estimate_backward_workspace(kLong, target_.capability) / static_cast<double>(plan.workspace_bytes), 1,
      0.01);
}

TEST_F(Plans, TheEstimateHoldsForUngroupedHeadsAndARaggedLength) {
  constexpr AttentionCase kGpt2{32, 900, 12, 12, 64, DType::fp16, true, true};
  for (const Model& model : {kAmpere, kHopper}) {
    const CudnnGraph plan = plan_attention(kGpt2, target_of(model));
    ASSERT_TRUE(plan.run) << plan.refusal;
    EXPECT_NEAR(
        estimate_backward_workspace(kGpt2, model.capability) / static_cast<double>(plan.workspace_bytes), 1,
        0.01);
  }
}

}  // namespace
}  // namespace mantissa::cuda
