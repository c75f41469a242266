#pragma once

// Each file of this folder adds its part to the module `mantissa._core`, which only the package itself calls.

#include <nanobind/nanobind.h>
#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "precision/quantizer.h"

namespace mantissa::python {

namespace nb = nanobind;

using Functions = std::map<std::string, nb::callable>;

// Each function takes a matrix on the CPU, the summed axis and a seed, and returns a float32 matrix.
std::vector<std::shared_ptr<const Quantizer>> quantizers_of(const Functions& functions);

void bind_precisions(nb::module_& module);
void bind_commands(nb::module_& module);
void bind_layers(nb::module_& module);
void bind_probes(nb::module_& module);
void bind_comparisons(nb::module_& module);

}  // namespace mantissa::python
