#include "kernels/elementwise.h"

#include <limits>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/elementwise.cpp"
#include <hwy/foreach_target.h>

#include <hwy/contrib/math/math-inl.h>

#include "kernels/cpu/math-inl.h"

HWY_BEFORE_NAMESPACE();
namespace mantissa::cpu::HWY_NAMESPACE {
namespace {

using kernels::Binary;
using kernels::Unary;

// Stores `element(index, count)` for every vector of `out`.
template <class Element>
void generate(const Tensor& out, const Element& element) {
  parallel_ranges(out.elements(), kTaskElements, [&](int64_t first, int64_t last) {
    const Values results(out);
    // Stores cannot alias a local copy, so the lambda's captures stay in registers.
    const Element local = element;
    for_lanes(last - first, [&](int64_t i, auto count) MANTISSA_INLINE {
      results.store(first + i, local(first + i, count), count);
    });
  });
}

// Highway's logarithm covers only positive, finite numbers.
HWY_INLINE Floats logarithm(Floats x) {
  const Floats special =
      hn::IfThenElse(x == zeros(), splat(-std::numeric_limits<float>::infinity()), hn::Sqrt(x));
  return hn::IfThenElse(hn::And(x > zeros(), hn::IsFinite(x)), hn::Log(kFloats, x), special);
}

// Calls `use` with a function that maps x to the value and derivative of `op` at x.
template <class Use>
void with_function(Unary op, const Use& use) {
  switch (op) {
    case Unary::abs:
      return use([](Floats x) MANTISSA_INLINE {
        return Tangent{hn::Abs(x), hn::IfThenZeroElse(x == zeros(), hn::CopySignToAbs(splat(1), x))};
      });
    case Unary::exp:
      return use([](Floats x) MANTISSA_INLINE { return Tangent{exponential(x), exponential(x)}; });
    case Unary::log: return use([](Floats x) MANTISSA_INLINE { return Tangent{logarithm(x), splat(1) / x}; });
    case Unary::sqrt:
      return use([](Floats x) MANTISSA_INLINE { return Tangent{hn::Sqrt(x), splat(0.5F) / hn::Sqrt(x)}; });
    case Unary::tanh:
      return use([](Floats x) MANTISSA_INLINE {
        return Tangent{
            hn::IfThenElse(hn::IsNaN(x), x, hn::Tanh(kFloats, hn::IfThenZeroElse(hn::IsNaN(x), x))),
            splat(4) * sigmoid(x + x).slope};
      });
    case Unary::relu:
      return use([](Floats x) MANTISSA_INLINE {
        return Tangent{hn::IfThenZeroElse(x < zeros(), x), hn::IfThenElseZero(x > zeros(), splat(1))};
      });
    case Unary::sigmoid: return use([](Floats x) MANTISSA_INLINE { return sigmoid(x); });
    case Unary::silu: return use([](Floats x) MANTISSA_INLINE { return silu(x); });
    case Unary::gelu_tanh: return use([](Floats x) MANTISSA_INLINE { return gelu_tanh(x); });
    case Unary::gelu_erf: return use([](Floats x) MANTISSA_INLINE { return gelu_erf(x); });
  }
}

// Like `with_function`, for the two functions that a gate can have.
template <class Use>
void with_gate(Unary op, const Use& use) {
  op == Unary::silu ? use([](Floats x) MANTISSA_INLINE { return silu(x); })
                    : use([](Floats x) MANTISSA_INLINE { return gelu_tanh(x); });
}

template <class Gate>
void apply_glu(const Gate& gate, const Tensor& gate_up, const Tensor& out) {
  const int64_t width = out.columns();
  parallel_ranges(out.rows(), rows_per_task(width), [&, width](int64_t first, int64_t last) {
    for (int64_t row = first; row < last; ++row) {
      const Values inputs = Values(gate_up) + 2 * row * width;
      const Values results = Values(out) + row * width;
      for_lanes(width, [&](int64_t i, auto count) MANTISSA_INLINE {
        results.store(i, gate(inputs.load(i)).value * inputs.load(width + i), count);
      });
    }
  });
}

template <class Gate>
void differentiate_glu(const Gate& gate, const Tensor& gate_up, const Tensor& gradient, const Tensor& out) {
  const int64_t width = gradient.columns();
  parallel_ranges(out.rows(), rows_per_task(width), [&, width](int64_t first, int64_t last) {
    for (int64_t row = first; row < last; ++row) {
      const Values inputs = Values(gate_up) + 2 * row * width;
      const Values gradients = Values(gradient) + row * width;
      const Values results = Values(out) + 2 * row * width;
      for_lanes(width, [&](int64_t i, auto count) MANTISSA_INLINE {
        const Tangent opening = gate(inputs.load(i));
        const Floats upstream = gradients.load(i);
        results.store(i, upstream * inputs.load(width + i) * opening.slope, count);
        results.store(width + i, upstream * opening.value, count);
      });
    }
  });
}

// An operand of a binary op: an array, or a scalar that is broadcast to every element.
class Operand {
 public:
  explicit Operand(const Tensor& tensor)
      : values_(tensor), single_(tensor.elements() == 1), number_(hn::GetLane(values_.load(0))) {}

  HWY_INLINE Floats at(int64_t index) const { return single_ ? splat(number_) : values_.load(index); }

 private:
  Values values_;
  bool single_;
  float number_;
};

class Elementwise final : public kernels::ElementwiseKernels {
 public:
  void fill(const Tensor& out, float value) const override {
    generate(out, [value](int64_t, auto) MANTISSA_INLINE { return splat(value); });
  }

  void convert(const Tensor& x, const Tensor& out) const override {
    generate(out, [xs = Values(x)](int64_t i, auto) MANTISSA_INLINE { return xs.load(i); });
  }

  void unary(Unary op, const Tensor& x, const Tensor& out) const override {
    with_function(op, [&](const auto& function) {
      generate(out, [function, xs = Values(x)](int64_t i, auto count)
                        MANTISSA_INLINE { return function(xs.load(i, count)).value; });
    });
  }

  void unary_backward(Unary op, const Tensor& x, const Tensor& gradient, const Tensor& out) const override {
    with_function(op, [&](const auto& function) {
      generate(out, [function, xs = Values(x), gradients = Values(gradient)](int64_t i, auto count)
                        MANTISSA_INLINE { return function(xs.load(i, count)).slope * gradients.load(i); });
    });
  }

  void binary(Binary op, const Tensor& a, const Tensor& b, const Tensor& out) const override {
    generate(out, [op, left = Operand(a), right = Operand(b)](int64_t i, auto) MANTISSA_INLINE {
      const Floats x = left.at(i);
      const Floats y = right.at(i);
      if (op == Binary::add) return x + y;
      if (op == Binary::subtract) return x - y;
      return op == Binary::multiply ? x * y : x / y;
    });
  }

  void glu(Unary op, const Tensor& gate_up, const Tensor& out) const override {
    with_gate(op, [&](const auto& gate) { apply_glu(gate, gate_up, out); });
  }

  void glu_backward(Unary op, const Tensor& gate_up, const Tensor& gradient,
                    const Tensor& out) const override {
    with_gate(op, [&](const auto& gate) { differentiate_glu(gate, gate_up, gradient, out); });
  }
};

}  // namespace

MANTISSA_IMPLEMENT(ElementwiseKernels, Elementwise)

}  // namespace mantissa::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
MANTISSA_DISPATCH(ElementwiseKernels)
#endif
