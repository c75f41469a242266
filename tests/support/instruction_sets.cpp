#include "tests/support/instruction_sets.h"

#include <hwy/targets.h>

#include "kernels/cpu/gemm_route.h"

namespace mantissa::test {

std::vector<int64_t> OnEachInstructionSet::all() {
  std::vector<int64_t> targets;
  for (int64_t rest = HWY_TARGETS; rest != 0; rest &= rest - 1) targets.push_back(rest & -rest);
  return targets;
}

std::string OnEachInstructionSet::name(const testing::TestParamInfo<int64_t>& info) {
  return hwy::TargetName(info.param);
}

void OnEachInstructionSet::SetUp() {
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
