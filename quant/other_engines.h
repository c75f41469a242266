#pragma once

#include <string>
#include <vector>

#include "models/language_model.h"
#include "models/layer_formats.h"

namespace mantissa {

// Says where `transformers` or vLLM cannot load the folder of a compressed model, or would compute other
// results than Mantissa.
std::vector<std::string> notes_on_other_engines(const LanguageModel& model, const LayerFormat& format);

}  // namespace mantissa
