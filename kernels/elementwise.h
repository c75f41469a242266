#pragma once

// Elementwise kernels. They compute in FP32 and round once, to the output's dtype.

#include <optional>

#include "core/tensor.h"

namespace mantissa::kernels {

enum class Unary : uint8_t { abs, exp, log, sqrt, tanh, sigmoid, relu, silu, gelu_tanh, gelu_erf };
enum class Binary : uint8_t { add, subtract, multiply, divide };

void fill(const Tensor& out, float value);
void convert(const Tensor& x, const Tensor& out);
// Returns `x` itself, not a copy, if it has that dtype already.
Tensor converted(const Tensor& x, DType dtype);

Tensor unary(Unary op, const Tensor& x);
// Returns the gradient of `x`, given the gradient of the result.
Tensor unary_backward(Unary op, const Tensor& x, const Tensor& gradient);

// Each operand has as many elements as `out`, or just one. `out` may be an operand.
void binary(Binary op, const Tensor& a, const Tensor& b, const Tensor& out);

// op(gate) × up, where the first half of each row of `gate_up` is the gate and the second half is up. The op
// is `silu` (SwiGLU) or `gelu_tanh` (GeGLU).
Tensor glu(Unary op, const Tensor& gate_up);
Tensor glu_backward(Unary op, const Tensor& gate_up, const Tensor& gradient);

// A unary function, a gated linear unit, or no activation.
struct Activation {
  std::optional<Unary> op{};
  bool gated = false;  // `glu`, in which `op` defaults to SiLU

  bool is_none() const { return !op && !gated; }
  Unary gate_op() const { return op.value_or(Unary::silu); }
  bool is_geglu() const { return gated && op == Unary::gelu_tanh; }
};

// A tensor with an activation that is yet to be applied, so that a quantising kernel can fuse it.
struct Activated {
  Tensor x;
  Activation activation{};
  // Optional: the gradient of the activation's result. If it is defined, `value` runs the activation's
  // backward and returns the gradient of `x`.
  Tensor gradient{};

  Shape shape() const;
  // Applies the activation. If the FP32 `column_sums` is defined, also adds each column's sum of the result
  // to it.
  Tensor value(const Tensor& column_sums = {}) const;
  Activated backward(const Tensor& at_result) const;
};

class ElementwiseKernels {
 public:
  static const ElementwiseKernels& cpu();
  static const ElementwiseKernels& cuda();
  virtual ~ElementwiseKernels() = default;

  virtual void fill(const Tensor& out, float value) const = 0;
  virtual void convert(const Tensor& x, const Tensor& out) const = 0;
  virtual void unary(Unary op, const Tensor& x, const Tensor& out) const = 0;
  virtual void unary_backward(Unary op, const Tensor& x, const Tensor& gradient, const Tensor& out) const = 0;
  virtual void binary(Binary op, const Tensor& a, const Tensor& b, const Tensor& out) const = 0;
  virtual void glu(Unary op, const Tensor& gate_up, const Tensor& out) const = 0;
  virtual void glu_backward(Unary op, const Tensor& gate_up, const Tensor& gradient,
                            const Tensor& out) const = 0;
  // Whether `activate_and_sum` can give this value and its column sums in one pass.
  virtual bool sums_columns(const Activated& /*x*/) const { return false; }
  virtual void activate_and_sum(const Activated& /*x*/, const Tensor& /*out*/,
                                const Tensor& /*column_sums*/) const {}
};

}  // namespace mantissa::kernels
