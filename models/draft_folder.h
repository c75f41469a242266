#pragma once

// A draft head's folder, in the layout that vLLM and SGLang read: config.json and model.safetensors.

#include <filesystem>

#include "core/communicator.h"
#include "models/draft_heads.h"

namespace mantissa {

// Whether the folder's config.json describes a draft head, and not a whole model.
bool holds_draft_head(const std::filesystem::path& folder);

// No weight is read until the head is initialised. Throws if the head does not fit the `model`.
std::unique_ptr<DraftHead> load_draft_head(const std::filesystem::path& folder,
                                           const TransformerConfig& model);

// All ranks must call it. The weights are FP32, and `dtype` is the one in which other engines are to run
// them.
void save_draft_head(const Communicator& ranks, DraftHead& head, const std::filesystem::path& folder,
                     DType dtype = DType::fp32);

}  // namespace mantissa
