#pragma once

// Tensors cross to and from Python by DLPack.

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>

#include <vector>

#include "core/tensor.h"

namespace mantissa::python {

namespace nb = nanobind;

using Array = nb::ndarray<nb::ro, nb::c_contig>;
using Exported = nb::ndarray<nb::array_api>;
using Sizes = std::vector<size_t>;

Sizes sizes_of(const Array& array);

// The array as a matrix, whose columns are its last axis. It is a view, which must not be written, unless our
// kernels could not read that memory safely. Call it inside `Place::run`.
Tensor borrowed(const Array& array);
// A view that keeps the tensor alive.
Exported exported(const Tensor& tensor, const Sizes& sizes);
Exported exported(const Tensor& tensor);

}  // namespace mantissa::python
