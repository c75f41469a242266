// Each path through one of NVIDIA's libraries first runs a tiny case beside a plain kernel of ours.
#pragma once

#include <string_view>

#include "core/tensor.h"

namespace mantissa::cuda {

// Normal values on the GPU, the same for the same name.
Tensor trial_values(std::string_view name, const Shape& shape, DType dtype = DType::fp32);

// Throws unless the two differ by no more than 16-bit rounding and tensor cores' short sums explain.
void require_agreement(std::string_view path, const Tensor& library, const Tensor& ours);

}  // namespace mantissa::cuda
