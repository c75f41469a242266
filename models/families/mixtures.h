#pragma once

// How a model with experts is stored. Mixtral is Mistral with experts, and Qwen3-MoE is Qwen3 with them. Any
// other such model has a type of our own, since `transformers` has no class for it.

#include "core/config_keys.h"
#include "models/family.h"

namespace mantissa {

constexpr const char* kMixtureTypes = "mixtral, qwen3_moe";

// Empty unless `model_type` is one with experts.
std::optional<TransformerConfig> read_mixture_config(const std::string& model_type, ConfigKeys& keys);
// The family's keys, with model_type.
Json write_mixture_config(const TransformerConfig& config);

// The stored modules of a router's or an expert's parameter, after its block's prefix.
std::vector<std::string> mixture_modules(const TransformerConfig& config, const NamedParameter& named);
// The tensor in which version 5 of `transformers` may instead hold that parameter, with those of all experts.
std::string stacked_name(const NamedParameter& named);

}  // namespace mantissa
