#pragma once

#include "core/quantized_tensor.h"
#include "tests/support/expectations.h"

namespace mantissa::test {

// With blocks along the summed axis, as in training.
QuantizedTensor gemm_operand(const Tensor& rows, const std::string& format, bool stored_transposed);

// Every format in every layout, with a bias and accumulating, and awkward sizes, against the reference.
void check_every_product();

}  // namespace mantissa::test
