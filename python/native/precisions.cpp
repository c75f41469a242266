// Presets and recipes, with quantisers that are Python functions.

#include "analysis/layer_probe.h"
#include "python/native/arrays.h"
#include "python/native/bindings.h"
#include "workflows/precision_choice.h"

namespace mantissa::python {
namespace {

class PythonQuantizer final : public Quantizer {
 public:
  // The last owner may be a thread that does not hold the interpreter's lock.
  PythonQuantizer(std::string name, const nb::callable& function)
      : name_(std::move(name)), function_(new nb::callable(function), [](const nb::callable* held) {
          const nb::gil_scoped_acquire locked;
          delete held;
        }) {}

  std::string name() const override { return name_; }

  Tensor round(const Tensor& x, int summed_axis, const RandomNumbers& random) const override {
    const Tensor on_host = x.to(Device::cpu);
    const std::vector seed{random.below(INT32_MAX, 0), random.below(INT32_MAX, 1)};
    const nb::gil_scoped_acquire locked;
    return borrowed(nb::cast<Array>((*function_)(exported(on_host), summed_axis, seed)))
        .clone()
        .to(x.device());
  }

 private:
  std::string name_;
  std::shared_ptr<const nb::callable> function_;
};

void make_precision(Precision* self, const std::string& name, const std::string& config,
                    const Functions& functions) {
  const NamedQuantizers quantizers(quantizers_of(functions));
  new (self) Precision(precision_named(name, parse_config(config, "the recipe")));
}

}  // namespace

std::vector<std::shared_ptr<const Quantizer>> quantizers_of(const Functions& functions) {
  std::vector<std::shared_ptr<const Quantizer>> quantizers;
  for (const auto& [name, function] : functions)
    quantizers.push_back(std::make_shared<PythonQuantizer>(name, function));
  return quantizers;
}

void bind_precisions(nb::module_& module) {
  nb::class_<Precision>(module, "Precision")
      .def("__init__", &make_precision)
      .def_ro("name", &Precision::name)
      .def_ro("loss_scaling", &Precision::loss_scaling)
      .def_ro("masters", &Precision::masters)
      .def_prop_ro("rounds_attention", [](const Precision& self) { return self.attention.rounds(); })
      .def_prop_ro(
          "settles",
          [](const Precision& self) { return self.pull.strength > 0 || self.osci_reset.threshold > 0; })
      .def("at_end", &Precision::at_end)
      .def("with_only", &analysis::with_only)
      .def_static("presets", [] {
        const std::vector<std::string_view> names = Precision::presets();
        return std::vector<std::string>(names.begin(), names.end());
      });
}

}  // namespace mantissa::python
