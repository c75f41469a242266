#pragma once

// The values of flags that several subcommands take.

#include <optional>
#include <string_view>

#include "nn/transformer_config.h"
#include "parallel/world.h"

namespace mantissa::cli {

// Decimal only, for int64_t, uint64_t and double. The error names `flag`.
template <class Number>
Number parse_number(std::string_view flag, std::string_view text);

void require_context_fits(int64_t context, const TransformerConfig& model);

// Empty for "auto".
std::optional<Device> device_named(std::string_view name);
// Applies --device and --threads. All ranks must call it.
Device choose_hardware(const World& world, std::string_view device, std::optional<int64_t> threads);

}  // namespace mantissa::cli
