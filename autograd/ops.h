#pragma once

// Differentiable ops for any model. Negative axes count from the end.

#include <vector>

#include "autograd/var.h"
#include "core/quant_spec.h"

namespace mantissa {

// Shapes broadcast as in NumPy. Two different dtypes give FP32, and a plain number keeps the other's.
Var operator+(const Var& a, const Var& b);
Var operator-(const Var& a, const Var& b);
Var operator*(const Var& a, const Var& b);
Var operator/(const Var& a, const Var& b);
Var operator+(const Var& a, float b);
Var operator-(const Var& a, float b);
Var operator*(const Var& a, float b);
Var operator/(const Var& a, float b);
Var operator+(float a, const Var& b);
Var operator-(float a, const Var& b);
Var operator*(float a, const Var& b);
Var operator/(float a, const Var& b);
Var operator-(const Var& x);

Var abs(const Var& x);
Var exp(const Var& x);
Var log(const Var& x);
Var sqrt(const Var& x);
Var tanh(const Var& x);
Var sigmoid(const Var& x);
Var relu(const Var& x);
Var silu(const Var& x);
Var gelu(const Var& x);       // with the error function
Var gelu_tanh(const Var& x);  // GPT-2's approximation

// Along the last axis, in FP32.
Var softmax(const Var& x);

// While a tape is in scope, zeroes each element with probability `rate` and scales up the others. In an
// `Engine` the mask follows from the seed, the step and the element's place in the global batch,
// given that the leading axis of `x` runs over the samples.
Var dropout(const Var& x, float rate);

Var to(const Var& x, DType dtype);
// Rounds to `format` and back, in blocks along the last axis. The gradient passes straight through.
Var fake_quantize(const Var& x, const QuantSpec& format);

// In FP32, over everything or over one axis, which the result lacks.
Var sum(const Var& x);
Var sum(const Var& x, int axis);
Var mean(const Var& x);
Var mean(const Var& x, int axis);

Var reshape(const Var& x, const Shape& shape);
Var transpose(const Var& x, int first_axis = -2, int second_axis = -1);
Var slice(const Var& x, int axis, int64_t first, int64_t count);
Var concatenate(const std::vector<Var>& parts, int axis);

// [..., m, k] by [k, n], or by [..., k, n] with the same leading axes, in the autocast dtype.
Var matmul(const Var& a, const Var& b);

}  // namespace mantissa
