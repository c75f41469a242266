#include "core/gpu.h"

#include <fmt/format.h>
#include <gtest/gtest.h>

#include <cstdlib>

#include "parallel/world.h"
#include "tests/support/backend.h"

// Tensor cores truncate as they add, and in FP8 keep about 14 bits between promotions.
const mantissa::test::Backend mantissa::test::kBackend{Device::cuda, "..", 1e-4, 3e-3};

int main(int argc, char** argv) {
  testing::InitGoogleTest(&argc, argv);
  const mantissa::cuda::Survey& survey = mantissa::cuda::survey();
  if (survey.gpus.empty()) {
    fmt::print("Skipped, with no GPU to test: {}\n", survey.problem);
    return 0;
  }
  if (survey.gpus.size() == 1) setenv("MANTISSA_CUDA_SHARE_GPU", "1", 1);
  mantissa::World().choose_device();  // each rank's own, before a test makes a tensor
  return RUN_ALL_TESTS();
}
