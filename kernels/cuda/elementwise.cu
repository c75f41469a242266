#include "kernels/elementwise.h"

#include "kernels/cuda/patch.h"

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
  const Pack inputs = x.load(first, count);
  out.store(first, count, chained(op, inputs, gradient.decode(given)));
}

// An operand of a binary op: an array, or a scalar that is broadcast to every element.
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

__device__ Pack times(const Pack& a, const Pack& b) {
  return pack_of([&](int i) { return a[i] * b[i]; });
}

__global__ void glu_kernel(Unary op, MatrixGrid grid, Values gate_up, Values out) {
  const auto [row, column, count] = grid.place();
  if (count == 0) return;
  const int64_t gate = 2 * row * grid.columns + column;
  const Stored ups = gate_up.fetch(gate + grid.columns, count);
  const Pack gates = gate_up.load(gate, count);
  out.store(row * grid.columns + column, count,
            times(apply<&Tangent::value>(op, gates), gate_up.decode(ups)));
}

__global__ void glu_backward_kernel(Unary op, MatrixGrid grid, Values gate_up, Values gradient, Values out) {
  const auto [row, column, count] = grid.place();
  if (count == 0) return;
  const int64_t gate = 2 * row * grid.columns + column;
  const Stored stored_ups = gate_up.fetch(gate + grid.columns, count);
  const Stored given = gradient.fetch(row * grid.columns + column, count);
  const Pack gates = gate_up.load(gate, count);
  const Pack upstream = gradient.decode(given);
  out.store(gate, count, chained(op, gates, times(upstream, gate_up.decode(stored_ups))));
  out.store(gate + grid.columns, count, times(upstream, apply<&Tangent::value>(op, gates)));
}

struct Bf16Sink {
  __device__ void write(const Patch<DType::bf16>& patch, uint32_t row, uint32_t column) const {
    const Bf16s corner = out.from(int64_t{row} * columns + column);
    unrolled([&](int r) { corner.put(int64_t{r} * columns, patch.rows[r]); });
  }

  Bf16s out;
  uint32_t columns;
};

// Runs the specialised activation kernel. Does nothing and returns false if there is none for the case.
bool activate_patches(const kernels::Activated& x, const Tensor& out, const Tensor& column_sums = {}) {
  using enum Origination;
  const auto from = origination_of(x);
  if (!from || !are_dense(DType::bf16, out)) return false;
  const Bf16Sink sink{out, static_cast<uint32_t>(out.columns())};
  if (from == gelu) launch_patches<gelu>(x, sink, column_sums);
  if (from == swiglu) launch_patches<swiglu>(x, sink, column_sums);
  if (from == gelu_backward) launch_patches<gelu_backward>(x, sink, column_sums);
  if (from == swiglu_backward) launch_patches<swiglu_backward>(x, sink, column_sums);
  return true;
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
    if (activate_patches({x, {op}}, out)) return;
    launch(unary_kernel, flat_grid(out.elements()), op, x, out, out.elements());
  }

  void unary_backward(Unary op, const Tensor& x, const Tensor& gradient, const Tensor& out) const override {
    if (activate_patches({x, {op}, gradient}, out)) return;
    launch(unary_backward_kernel, flat_grid(out.elements()), op, x, gradient, out, out.elements());
  }

  void binary(Binary op, const Tensor& a, const Tensor& b, const Tensor& out) const override {
    launch(binary_kernel, flat_grid(out.elements()), op, Operand(a), Operand(b), out, out.elements());
  }

  void glu(Unary op, const Tensor& gate_up, const Tensor& out) const override {
    if (activate_patches({gate_up, {op, true}}, out)) return;
    const MatrixGrid grid(out.rows(), out.columns());
    launch(glu_kernel, grid, op, grid, gate_up, out);
  }

  void glu_backward(Unary op, const Tensor& gate_up, const Tensor& gradient,
                    const Tensor& out) const override {
    if (activate_patches({gate_up, {op, true}, gradient}, out)) return;
    const MatrixGrid grid(gradient.rows(), gradient.columns());
    launch(glu_backward_kernel, grid, op, grid, gate_up, gradient, out);
  }

  bool sums_columns(const kernels::Activated& x) const override { return origination_of(x).has_value(); }

  void activate_and_sum(const kernels::Activated& x, const Tensor& out,
                        const Tensor& column_sums) const override {
    activate_patches(x, out, column_sums);
  }
};

}  // namespace
}  // namespace mantissa::cuda

MANTISSA_IMPLEMENT_ON_CUDA(ElementwiseKernels, Elementwise)
