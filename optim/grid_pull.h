#pragma once

#include "autograd/precision_plan.h"
#include "optim/flat_unit.h"
#include "optim/options.h"

namespace mantissa {

// The share of the way to their rounded values that weights go in this step.
float pull_rate(const GridPull& pull, const Schedule& lr, int64_t step);

// Moves the unit's masters toward the values that the forward GEMMs have just used, unless `state` says that
// the step is skipped. A rank rounds its own slice, so a block that two ranks share is left alone; there is
// none if the rows are whole blocks.
void pull_to_grid(const FlatUnit& unit, const PrecisionPlan& plan, const Tensor& state);

}  // namespace mantissa
