#pragma once

#include "models/model_folder.h"
#include "quant/gguf/container.h"

namespace mantissa::gguf {

// Adds the vocabulary, the start and end tokens, the chat templates, and the model's `name`, which
// llama.cpp's tokenizer also reads. Throws for a tokenizer that llama.cpp lacks, and returns notes on the
// cases in which it will tokenise differently.
std::vector<std::string> add_tokenizer(const ModelFolder& folder, const std::string& name,
                                       Metadata& metadata);

}  // namespace mantissa::gguf
