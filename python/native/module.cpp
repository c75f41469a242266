#include "cli/caster.h"
#include "core/error.h"
#include "kernels/quantize.h"
#include "python/native/arrays.h"
#include "python/native/bindings.h"
#include "python/native/place.h"

namespace mantissa::python {
namespace {

Exported cast(const cli::Caster& caster, const Array& x, const Place& place) {
  Tensor rounded;
  place.run([&] {
    const Tensor values = borrowed(x);
    rounded = kernels::dequantize(caster(values, ""));
    if (rounded.data() == values.data()) rounded = rounded.clone();
  });
  return exported(rounded, sizes_of(x));
}

void raise_errors_as(const nb::type_object& type) {
  // A message may quote a file's name, which need not be UTF-8.
  nb::register_exception_translator(
      [](const std::exception_ptr& thrown, void* raised) {
        try {
          std::rethrow_exception(thrown);
        } catch (const Error& error) {
          PyErr_SetObject(static_cast<PyObject*>(raised),
                          nb::bytes(error.what()).attr("decode")("utf-8", "replace").ptr());
        }
      },
      type.inc_ref().ptr());
}

void bind_casts(nb::module_& module) {
  nb::class_<Place>(module, "Place")
      .def(nb::init<int>(), nb::arg("threads") = 0)
      .def_static("on_gpu", [](int gpu, uintptr_t stream) {
        return Place{0, gpu, std::bit_cast<void*>(stream)};
      });
  nb::class_<cli::Caster>(module, "Caster")
      .def("__init__",
           [](cli::Caster* self, const std::string& format, const std::string& scale_rule,
              const std::string& rounding, std::optional<int64_t> group_size, std::optional<int64_t> seed) {
             new (self) cli::Caster({format, scale_rule, rounding, group_size, seed});
           })
      .def_prop_ro("notes", &cli::Caster::notes)
      .def("__call__", &cast);
}

}  // namespace
}  // namespace mantissa::python

NB_MODULE(_core, module) {
  using namespace mantissa::python;
  nb::set_leak_warnings(false);  // PyTorch keeps graphs, and so our objects, until after the interpreter ends
  module.def("raise_errors_as", &raise_errors_as);
  bind_casts(module);
  bind_precisions(module);
  bind_commands(module);
  bind_layers(module);
  bind_probes(module);
  bind_comparisons(module);
}
