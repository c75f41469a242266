#include "models/hf/qat_scales.h"

#include <algorithm>
#include "autograd/parameter_storage.h"
#include "autograd/precision_plan.h"

#include "core/check.h"
#include "core/safetensors.h"
#include "precision/fixed_grid.h"

namespace mantissa {
namespace {

// The scales and zero points that a matrix has, with their names in the file.
std::vector<std::pair<StoredTensor, Tensor>> arrays_of(const std::string& layer,
                                                       const QuantizedTensor& matrix) {
  std::vector<std::pair<StoredTensor, Tensor>> arrays;
  for (const auto& [name, array] : {std::pair(".block_scales", matrix.block_scales),
                                    {".tensor_scale", matrix.tensor_scale},
                                    {".zero_points", matrix.zero_points}}) {
    if (array.defined())
      arrays.emplace_back(
          StoredTensor{layer + name, array.dtype() == DType::u8 ? "U8" : "F32", array.shape()}, array);
  }
  return arrays;
}

}  // namespace

const FixedGrid* kept_grid(const Parameter& weight, const LayerFormats& formats) {
  const FixedGrid* grid = ParameterStorage::grid(weight).get();
  const auto format = formats.find(layer_name(weight));
  return grid != nullptr && format != formats.end() && format->second.weights == grid->scales().spec
             ? grid
             : nullptr;
}

bool save_qat_scales(const Module& model, const LayerFormats& formats, const std::filesystem::path& folder) {
  std::vector<StoredTensor> stored;
  std::vector<Tensor> contents;
  for (const Parameter* weight : model.parameters()) {
    const FixedGrid* grid = kept_grid(*weight, formats);
    if (grid == nullptr) continue;
    for (const auto& [tensor, content] : arrays_of(layer_name(*weight), grid->scales())) {
      stored.push_back(tensor);
      contents.push_back(content);
    }
  }
  if (stored.empty()) return false;
  write_safetensors(folder / kQatScalesFile, stored, {},
                    [&](size_t index, int64_t /*written*/) { return contents[index]; });
  return true;
}

void load_qat_scales(Module& model, const LayerFormats& formats, const std::filesystem::path& folder) {
  const SafetensorsReader file(folder / kQatScalesFile);
  for (Parameter* weight : model.parameters()) {
    const auto format = formats.find(layer_name(*weight));
    const auto is_own = [&](const StoredTensor& tensor) {
      return tensor.name.starts_with(format->first + ".");
    };
    if (format == formats.end() || std::ranges::none_of(file.tensors(), is_own)) continue;
    const QuantizedTensor matrix =
        QuantizedTensor::empty(format->second.weights, weight->shape()[0], weight->shape()[1], Device::cpu);
    for (const auto& [wanted, array] : arrays_of(format->first, matrix)) {
      const auto found = std::ranges::find(file.tensors(), wanted.name, &StoredTensor::name);
      require(found != file.tensors().end() && found->type == wanted.type && found->shape == wanted.shape,
              "{} lacks {} in {} of shape {}", file.path(), wanted.name, wanted.type, wanted.shape);
      array.flat().copy_from(file.read(*found).flat());
    }
    ParameterStorage::set_grid(*weight, std::make_shared<FixedGrid>(matrix));
  }
}

}  // namespace mantissa
