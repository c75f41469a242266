#pragma once

// Converts layer formats to and from compressed-tensors' QuantizationArgs. Settings that QuantizationArgs
// cannot express go under the key "mantissa".

#include "core/json.h"
#include "models/layer_formats.h"

namespace mantissa {

// Converts to and from the "weights" and "input_activations" of one quantisation scheme.
Json to_json(const LayerFormat& format);
LayerFormat read_layer_format(const Json& scheme);
BlockShape read_block_shape(const Json& sizes, std::string_view key);

bool needs_own_words(const LayerFormat& format);

Json to_json(const LayerFormats& formats);
LayerFormats read_layer_formats(const Json& record);

}  // namespace mantissa
