#pragma once

#include <span>

#include "core/function_ref.h"
#include "models/language_model.h"

namespace mantissa {

struct ModelStates {
  Logits logits;
  // What a draft head reads: the streams that enter the tapped layers, side by side, or without taps the
  // final normed state.
  Tensor features;
};

// Runs the model on from its embedding, without a gradient. `cache_of` gives a layer's cache, or null.
ModelStates forward_tapped(LanguageModel& model, LanguageModel::Embedded start, const Sequences& sequences,
                           std::span<const int64_t> taps, FunctionRef<LayerCache*(size_t layer)> cache_of);

}  // namespace mantissa
