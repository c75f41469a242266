#pragma once

// Between a split parameter's FP32 whole and the part of one tensor-parallel rank.

#include "autograd/parameter.h"
#include "core/communicator.h"

namespace mantissa {

// All the ranks must call it.
Tensor join_parts(const Parameter& parameter, const Tensor& own, const Communicator& ranks);
Tensor cut_part(const Parameter& parameter, const Tensor& whole, const Communicator& ranks);

}  // namespace mantissa
