#include "tests/support/instruction_sets.h"

#include <hwy/targets.h>

#include "kernels/cpu/gemm_route.h"
#include "tests/support/backend.h"

namespace mantissa::test {

std::vector<int64_t> OnEachInstructionSet::all() {
  if (on_cuda()) return {0};
  std::vector<int64_t> targets;
  for (int64_t rest = HWY_TARGETS; rest != 0; rest &= rest - 1) targets.push_back(rest & -rest);
  return targets;
}

std::string OnEachInstructionSet::name(const testing::TestParamInfo<int64_t>& info) {
  return on_cuda() ? "cuda" : hwy::TargetName(info.param);
}

void OnEachInstructionSet::SetUp() {
  if (on_cuda()) return;
  if (GetParam() != HWY_STATIC_TARGET && (hwy::SupportedTargets() & GetParam()) == 0) {
    GTEST_SKIP() << "this processor lacks " << hwy::TargetName(GetParam());
  }
  hwy::SetSupportedTargetsForTest(GetParam());
}

void OnEachInstructionSet::TearDown() {
  hwy::SetSupportedTargetsForTest(0);
  cpu::force_gemm_route(std::nullopt);
}

}  // namespace mantissa::test
