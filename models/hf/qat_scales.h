#pragma once
// The fixed grids of a QAT run that started from a packed folder. They lie beside the unrounded weights, in a
// safetensors file whose name keeps other programs from taking it for weights.

#include <filesystem>
#include "models/layer_formats.h"

namespace mantissa {

constexpr const char* kQatScalesFile = "mantissa_qat.scales";

// The weight's grid, or null unless `formats` gives its layer that grid's format.
const FixedGrid* kept_grid(const Parameter& weight, const LayerFormats& formats);

// Writes the grids that belong to `formats`, and returns whether there were any.
bool save_qat_scales(const Module& model, const LayerFormats& formats, const std::filesystem::path& folder);
void load_qat_scales(Module& model, const LayerFormats& formats, const std::filesystem::path& folder);

}  // namespace mantissa
