// Trains one linear layer in an Engine for three steps, and writes every tensor that passes through it. The
// Python package's tests expect the same bits from a converted layer. Usage: record_linear PRESET FOLDER
#include <fmt/format.h>

#include <map>

#include "core/safetensors.h"
#include "kernels/elementwise.h"
#include "recipes/mantissa.h"

namespace mantissa {
namespace {

constexpr int64_t kRows = 72, kInputs = 80, kOutputs = 48;

struct Model : Module {
  Linear layer{this, "layer", kInputs, kOutputs};
  Parameter anchor{this, "anchor", {1}, constant(0)};  // makes the layer's input need a gradient
};

Tensor random_matrix(int64_t columns, std::string_view name, int step) {
  const RandomNumbers random(1, name, step);
  const Tensor matrix = Tensor::empty({kRows, columns});
  for (uint64_t index = 0; float& value : matrix.floats())
    value = static_cast<float>(step) * (random.uniform(index++) - 0.5F);
  return matrix;
}

void record_steps(const std::string& preset, const std::filesystem::path& folder) {
  const World world;
  Model model;
  Engine engine(world, model,
                {.precision = Precision(preset), .loss_scale = {.initial = 1}, .device = Device::cpu});
  for (int step = 1; step <= 3; ++step) {
    std::map<std::string, Tensor> seen{{"x", random_matrix(kInputs, "x", step)},
                                       {"dy", random_matrix(kOutputs, "dy", step)},
                                       {"weight", model.layer.weight.value().clone()},
                                       {"bias", model.layer.bias->value().clone()}};
    engine.step({Tensor::zeros({1, 1}), Tensor::zeros({1, 1})}, [&](const Batch& /*unused*/) {
      const Var y = model.layer(record("x", seen["x"], {model.anchor}, [&](const Tensor& dx) {
        seen["dx"] = dx.clone();
        return std::vector{Tensor()};
      }));
      seen["y"] = y.value();
      return Loss(record("dy", Tensor::scalar(1), {y}, [&](const Tensor& /*seed*/) {
        return std::vector{kernels::converted(seen["dy"], seen["y"].dtype())};
      }));
    });
    seen["dweight"] = model.layer.weight.gradient();
    seen["dbias"] = model.layer.bias->gradient();
    std::vector<StoredTensor> stored;
    stored.reserve(seen.size());
    for (const auto& [name, tensor] : seen) stored.push_back({.name = name, .shape = tensor.shape()});
    write_safetensors(folder / fmt::format("{}.safetensors", step), stored, {}, [&](size_t index, int64_t) {
      return kernels::converted(seen[stored[index].name], DType::fp32);
    });
  }
}

}  // namespace
}  // namespace mantissa

int main(int argc, char** argv) try {
  if (argc != 3) return 2;
  mantissa::record_steps(argv[1], argv[2]);
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
