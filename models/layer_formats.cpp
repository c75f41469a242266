#include "models/layer_formats.h"

#include "autograd/parameter_storage.h"
#include "autograd/precision_plan.h"
#include "precision/fixed_grid.h"

namespace mantissa {

LayerFormats uniform_formats(const Module& model, const LayerFormat& format,
                             const std::vector<std::string>& exclude) {
  require_matching_layers("`exclude`", exclude, model.parameters());
  LayerFormats formats;
  for (const Parameter* weight : model.parameters()) {
    if (!layer_name(*weight).empty() && !names_layer(exclude, *weight))
      formats.emplace(layer_name(*weight), format);
  }
  return formats;
}

LayerFormats qat_formats(const Module& model, const Precision& precision) {
  const PrecisionPlan plan(precision.at_end(), model.parameters(), Device::cpu);
  LayerFormats formats;
  for (const Parameter* weight : model.parameters()) {
    const Recipe* recipe = plan.recipe_of(*weight);
    if (recipe == nullptr || !recipe->straight_through || !recipe->forward.right.format.element.packed())
      continue;
    const QuantSpec& input = recipe->forward.left.format;
    const QuantSpec& own = recipe->forward.right.format;
    const auto& grid = ParameterStorage::grid(*weight);
    formats[layer_name(*weight)] = {grid && grid->suits(own) ? grid->scales().spec : own,
                                    input.element.packed() ? std::optional(input) : std::nullopt};
  }
  return formats;
}

}  // namespace mantissa
