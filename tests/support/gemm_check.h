#pragma once

#include "core/quantized_tensor.h"
#include "tests/support/expectations.h"

namespace mantissa::test {

// Checks one pair of formats in all four layouts. `sizes` are the rows, the columns and the depth.
void check_product(const std::string& left, const std::string& right, const Shape& sizes);

// Quantises `rows` with its blocks along the GEMM's summed axis, as training does. That axis is the last of
// `rows`, or the first of the result if `stored_transposed`.
QuantizedTensor gemm_operand(const Tensor& rows, const std::string& format, bool stored_transposed);

// Compares `gemm` with the reference for every format and transposition, with a bias and with accumulation. A
// few formats also run at awkward sizes.
void check_every_product();

}  // namespace mantissa::test
