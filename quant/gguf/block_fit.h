#pragma once

#include "quant/gguf/block_types.h"

namespace mantissa::gguf {

// The block of `type` nearest to these values. Each one's error counts by its importance, if there is any.
// Without that, q8_0 and q4_0 follow their definitions, and so have the bytes of every other writer.
Block fit_block(Type type, std::span<const float> values, std::span<const float> importance);

}  // namespace mantissa::gguf
