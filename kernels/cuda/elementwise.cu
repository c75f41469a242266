#include "kernels/elementwise.h"

#include "kernels/cuda/activations.h"

namespace mantissa::cuda {
namespace {

using kernels::Binary;
using kernels::Unary;

__global__ void fill_kernel(Values out, int64_t elements, float value) {
  const auto [first, count] = flat_place(elements);
  out.store(first, count, pack_of([&](int) { return value; }));
}

__global__ void convert_kernel(Values x, Values out, int64_t elements) {
  const auto [first, count] = flat_place(elements);
  out.store(first, count, x.load(first, count));
}

__global__ void unary_kernel(Unary op, Values x, Values out, int64_t elements) {
  const auto [first, count] = flat_place(elements);
  if (count > 0) out.store(first, count, apply<&Tangent::value>(op, x.load(first, count)));
}

__global__ void unary_backward_kernel(Unary op, Values x, Values gradient, Values out, int64_t elements) {
  const auto [first, count] = flat_place(elements);
  if (count == 0) return;
  const Stored given = gradient.fetch(first, count);
  const Pack slopes = apply<&Tangent::slope>(op, x.load(first, count));
  const Pack upstream = gradient.decode(given);
  out.store(first, count, pack_of([&](int i) { return slopes[i] * upstream[i]; }));
}

// An array, or one number for every element.
struct Operand {
  explicit Operand(const Tensor& tensor) : values(tensor), single(tensor.elements() == 1) {}

  __device__ Stored fetch(int64_t first, int count) const {
    return single ? values.fetch(0, 1) : values.fetch(first, count);
  }
  __device__ Pack decode(const Stored& stored) const {
    const Pack pack = values.decode(stored);
    return pack_of([&](int i) { return single ? pack[0] : pack[i]; });
  }

  Values values;
  bool single;
};

__global__ void binary_kernel(Binary op, Operand a, Operand b, Values out, int64_t elements) {
  const auto [first, count] = flat_place(elements);
  if (count == 0) return;
  const Stored right = b.fetch(first, count);
  const Pack x = a.decode(a.fetch(first, count));
  const Pack y = b.decode(right);
  out.store(first, count, pack_of([&](int i) {
              if (op == Binary::divide) return x[i] / y[i];
              return op == Binary::multiply ? x[i] * y[i] : x[i] + (op == Binary::add ? y[i] : -y[i]);
            }));
}

__global__ void swiglu_kernel(MatrixGrid grid, Values gate_up, Values out) {
  const auto [row, column, count] = grid.place();
  if (count == 0) return;
  const int64_t gate = 2 * row * grid.columns + column;
  const Stored ups = gate_up.fetch(gate + grid.columns, count);
  const Pack gates = gate_up.load(gate, count);
  out.store(row * grid.columns + column, count, swiglu(gates, gate_up.decode(ups)));
}

__global__ void swiglu_backward_kernel(MatrixGrid grid, Values gate_up, Values gradient, Values out) {
  const auto [row, column, count] = grid.place();
  if (count == 0) return;
  const int64_t gate = 2 * row * grid.columns + column;
  const Stored stored_ups = gate_up.fetch(gate + grid.columns, count);
  const Stored given = gradient.fetch(row * grid.columns + column, count);
  const Pack gates = gate_up.load(gate, count);
  const Pack ups = gate_up.decode(stored_ups);
  const Pack upstream = gradient.decode(given);
  Pack at_gates;
  Pack at_ups;
  unrolled([&](int i) {
    const Tangent opening = silu(gates[i]);
    at_gates[i] = upstream[i] * ups[i] * opening.slope;
    at_ups[i] = upstream[i] * opening.value;
  });
  out.store(gate, count, at_gates);
  out.store(gate + grid.columns, count, at_ups);
}

class Elementwise final : public kernels::ElementwiseKernels {
 public:
  void fill(const Tensor& out, float value) const override {
    launch(fill_kernel, flat_grid(out.elements()), out, out.elements(), value);
  }

  void convert(const Tensor& x, const Tensor& out) const override {
    launch(convert_kernel, flat_grid(out.elements()), x, out, out.elements());
  }

  void unary(Unary op, const Tensor& x, const Tensor& out) const override {
    launch(unary_kernel, flat_grid(out.elements()), op, x, out, out.elements());
  }

  void unary_backward(Unary op, const Tensor& x, const Tensor& gradient, const Tensor& out) const override {
    launch(unary_backward_kernel, flat_grid(out.elements()), op, x, gradient, out, out.elements());
  }

  void binary(Binary op, const Tensor& a, const Tensor& b, const Tensor& out) const override {
    launch(binary_kernel, flat_grid(out.elements()), op, Operand(a), Operand(b), out, out.elements());
  }

  void swiglu(const Tensor& gate_up, const Tensor& out) const override {
    const MatrixGrid grid(out.rows(), out.columns());
    launch(swiglu_kernel, grid, grid, gate_up, out);
  }

  void swiglu_backward(const Tensor& gate_up, const Tensor& gradient, const Tensor& out) const override {
    const MatrixGrid grid(gradient.rows(), gradient.columns());
    launch(swiglu_backward_kernel, grid, grid, gate_up, gradient, out);
  }
};

}  // namespace
}  // namespace mantissa::cuda

MANTISSA_IMPLEMENT_ON_CUDA(ElementwiseKernels, Elementwise)
