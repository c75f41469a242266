// A probe whose passes PyTorch runs.

#include "analysis/layer_probe.h"
#include "cli/probe_results.h"
#include "python/native/arrays.h"
#include "python/native/bindings.h"
#include "python/native/layers.h"
#include "python/native/place.h"

namespace mantissa::python {
namespace {

using analysis::Probe;

void make_probe(Probe* self, const std::string& precision, const std::vector<std::string>& layers) {
  new (self) Probe{precision};
  for (const std::string& name : layers) self->layers.push_back({name});
}

// With a `gemm`, the gradient comes from a pass that rounded only that one.
void add_gradient(Probe& probe, const Place& place, const Array& rounded, const Array& exact, float scale,
                  std::optional<size_t> layer, std::optional<size_t> gemm) {
  place.run([&] {
    const analysis::Agreement part = analysis::agreement_of(borrowed(rounded), borrowed(exact), scale);
    add(gemm ? probe.by_gemm.at(*gemm) : probe.gradient, part);
    if (layer && !gemm) add(probe.layers.at(*layer).gradient, part);
  });
}

void measure_layer(Probe& probe, Layers& layers, const Call& call, const Place& place, const Array& weight,
                   const Array& input, const Array& gradient, int64_t samples, double terms) {
  place.run([&] {
    layers.with_weight(call, borrowed(weight), [&](Parameter& parameter) {
      analysis::ExactLayer(parameter, borrowed(input), borrowed(gradient))
          .measure(layers.plan(), samples, terms, probe.layers.at(call.layer));
    });
  });
}

}  // namespace

void bind_probes(nb::module_& module) {
  nb::class_<Probe>(module, "Probe")
      .def("__init__", &make_probe)
      .def_rw("exact_loss", &Probe::exact_loss)
      .def_rw("loss", &Probe::loss)
      .def("add_gradient", &add_gradient)
      .def("measure_layer", &measure_layer);
  module.def("json_of", &cli::json_of);
}

}  // namespace mantissa::python
