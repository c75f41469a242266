#include <nanobind/stl/array.h>

#include "core/check.h"
#include "kernels/elementwise.h"
#include "python/native/arrays.h"
#include "python/native/bindings.h"
#include "python/native/layers.h"
#include "python/native/place.h"

namespace mantissa::python {
namespace {

constexpr size_t kParts = 5;

// A forward's tensors go to PyTorch, so that checkpointing and offloading see them. This is the rest of it.
struct Saved {
  Layers::Forward forward;
  std::array<std::optional<std::pair<Shape, DType>>, kParts> layouts{};
  Sizes input_sizes;
  DType input_dtype;
};

std::array<Tensor*, kParts> parts_of(Layers::Forward& forward) {
  QuantizedTensor& input = forward.input.matrix;
  return {&input.codes, &input.block_scales, &input.tensor_scale, &input.zero_points, &forward.non_finite};
}

std::optional<Exported> if_defined(const Tensor& tensor) {
  return tensor.defined() ? std::optional(exported(tensor)) : std::nullopt;
}

auto forward(Layers& layers, const Call& call, const Place& place, const Array& x, const Array& weight,
             const std::optional<Array>& bias, DType result_dtype) {
  Saved saved{.input_sizes = sizes_of(x)};
  Tensor result;
  place.run([&] {
    const Tensor input = borrowed(x);
    saved.input_dtype = input.dtype();
    saved.forward = layers.forward(call, input, borrowed(weight), bias ? borrowed(*bias) : Tensor());
    result = kernels::converted(std::exchange(saved.forward.result, {}), result_dtype);
  });
  std::vector<std::optional<Exported>> parts;
  for (Tensor* part : parts_of(saved.forward)) {
    if (part->defined()) saved.layouts[parts.size()].emplace(part->shape(), part->dtype());
    parts.push_back(if_defined(std::exchange(*part, {})));
  }
  Sizes sizes = saved.input_sizes;
  sizes.back() = result.columns();
  return std::tuple(exported(result, sizes), saved, parts);
}

auto backward(Layers& layers, Call call, const Place& place, const Saved& saved,
              const std::array<std::optional<Array>, kParts>& parts, const Array& weight,
              const Array& gradient) {
  Layers::Backward gradients;
  place.run([&] {
    Layers::Forward forward = saved.forward;
    for (size_t index = 0; index < kParts; ++index) {
      const auto& layout = saved.layouts[index];
      if (!layout) continue;
      const Tensor part = parts[index] ? borrowed(*parts[index]) : Tensor();
      require(part.defined() && part.dtype() == layout->second,
              "a saved tensor came back in another dtype; packed activations cannot be converted");
      *parts_of(forward)[index] = part.reshape(layout->first);
    }
    gradients = layers.backward(call, forward, borrowed(weight), borrowed(gradient), saved.input_dtype);
  });
  return std::tuple(
      gradients.input.defined() ? std::optional(exported(gradients.input, saved.input_sizes)) : std::nullopt,
      if_defined(gradients.weight), if_defined(gradients.bias), exported(gradients.non_finite));
}

}  // namespace

void bind_layers(nb::module_& module) {
  nb::enum_<DType>(module, "DType")
      .value("FP32", DType::fp32)
      .value("BF16", DType::bf16)
      .value("FP16", DType::fp16);
  nb::class_<LayerShape>(module, "LayerShape").def(nb::init<std::string, int64_t, int64_t>());
  nb::class_<Call>(module, "Call")
      .def(nb::init<size_t, int64_t, int64_t, int64_t, bool, bool, bool>())
      .def_rw("draw", &Call::draw);
  const nb::class_<Saved> saved(module, "Saved");
  nb::class_<Layers>(module, "Layers")
      .def("__init__",
           [](Layers* self, const Precision& precision, const std::vector<LayerShape>& shapes,
              const Place& place, uint64_t seed) {
             place.run([&] { new (self) Layers(precision, shapes, place.device(), seed); });
           })
      .def("forward", &forward)
      .def("backward", &backward)
      .def("settled",
           [](Layers& self, const Call& call, const Place& place, const Array& weight, double lr,
              int64_t steps) {
             Tensor masters;
             place.run([&] { masters = self.settled(call, borrowed(weight), lr, steps); });
             return if_defined(masters);
           })
      .def("commit_scales",
           [](Layers& self, const Place& place) { place.run([&] { self.commit_scales(); }); });
}

}  // namespace mantissa::python
