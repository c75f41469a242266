#pragma once

#include "core/json.h"
#include "kernels/profile.h"
#include "recipes/cli/table.h"

namespace mantissa::cli {

// Where the time of `train --profile` goes.
struct StepProfile {
  kernels::KernelCosts costs;
  int64_t steps = 0;
  double seconds = 0;

  // Each kernel, from the slowest. This measures its limit on the device: for matrix products that of a large
  // square one in `compute`, and for the others that of copying as many bytes.
  Json summary(Device device, DType compute) const;
};

Table profile_table(const Json& summary);

}  // namespace mantissa::cli
