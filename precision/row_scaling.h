#pragma once

// Rounds the tokens of a batch apart from each other, so that no request changes another's answer.

#include "kernels/quantize.h"

namespace mantissa {

// Whether a row's codes would depend on the other rows, or on its place among them.
bool couples_rows(const kernels::QuantizeRequest& cast);

// Rounds each row to nearest, with scales of its own in place of any that rows would share.
QuantizedTensor quantize_rows_apart(const Tensor& x, kernels::QuantizeRequest cast);

}  // namespace mantissa
