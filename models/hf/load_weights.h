#pragma once

#include "models/hf/packed_layout.h"

namespace mantissa {

// Makes the files the source of every parameter's starting values. `layout` is null unless they are
// quantised. Throws, before it changes the model, if a tensor is missing, is left over or has the wrong
// shape.
void load_stored_weights(LanguageModel& model, const std::shared_ptr<const WeightFiles>& files,
                         const PackedLayout* layout);

}  // namespace mantissa
