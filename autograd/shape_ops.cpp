// Ops that move or sum elements.

#include "autograd/ops.h"
#include "autograd/tape.h"
#include "kernels/backend.h"
#include "kernels/layout.h"
#include "kernels/reduce.h"

namespace mantissa {

Var sum(const Var& x) { return sum(reshape(x, {x.value().elements()}), 0); }

Var sum(const Var& x, int axis) {
  return record("sum", kernels::sum(x.value(), axis), {x}, [axis, shape = x.shape()](const Tensor& gradient) {
    return std::vector{kernels::expand(gradient.reshape(shape.with(axis, 1)), shape)};
  });
}

Var mean(const Var& x) { return sum(x) / static_cast<float>(x.value().elements()); }

Var mean(const Var& x, int axis) { return sum(x, axis) / static_cast<float>(x.shape()[axis]); }

Var reshape(const Var& x, const Shape& shape) {
  return record("reshape", x.value().reshape(shape), {x}, [original = x.shape()](const Tensor& gradient) {
    return std::vector{gradient.reshape(original)};
  });
}

Var transpose(const Var& x, int first_axis, int second_axis) {
  return record("transpose", kernels::transpose(x.value(), first_axis, second_axis), {x},
                [=](const Tensor& gradient) {
                  return std::vector{kernels::transpose(gradient, first_axis, second_axis)};
                });
}

Var slice(const Var& x, int axis, int64_t first, int64_t count) {
  const Tensor part = Tensor::empty(x.shape().with(axis, count), x.dtype(), x.value().device());
  kernels::copy_along(axis, count, x.value(), first, part, 0);
  return record("slice", part, {x}, [axis, first, count, shape = x.shape()](const Tensor& gradient) {
    const Tensor whole = Tensor::zeros(shape, gradient.dtype(), gradient.device());
    kernels::copy_along(axis, count, gradient, 0, whole, first);
    return std::vector{whole};
  });
}

Var concatenate(const std::vector<Var>& parts, int axis) {
  require(!parts.empty(), "concatenate: there are no parts");
  std::vector<int64_t> starts{0};
  DType dtype = parts[0].dtype();
  for (const Var& part : parts) {
    starts.push_back(starts.back() + part.shape()[axis]);
    if (part.dtype() != dtype) dtype = DType::fp32;
  }
  const Tensor whole =
      Tensor::empty(parts[0].shape().with(axis, starts.back()), dtype, parts[0].value().device());
  for (size_t i = 0; i < parts.size(); ++i) {
    kernels::copy_along(axis, starts[i + 1] - starts[i], to(parts[i].value(), dtype).value(), 0, whole,
                        starts[i]);
  }
  return record("concatenate", whole, parts, [axis, starts](const Tensor& gradient) {
    std::vector<Tensor> gradients;
    for (size_t i = 0; i + 1 < starts.size(); ++i) {
      gradients.push_back(slice(gradient, axis, starts[i], starts[i + 1] - starts[i]).value());
    }
    return gradients;
  });
}

}  // namespace mantissa
