#pragma once

#include <string>
#include <vector>

#include "core/quantized_tensor.h"
#include "quant/gguf/block_types.h"

namespace mantissa::gguf {

// These rows of a matrix on the CPU, in this order, as a GGUF tensor's bytes.

// Of FP32 values, rounded. `importance` is by column, or empty.
std::string encode_rows(const Tensor& matrix, const std::vector<int32_t>& rows, Type type,
                        const std::vector<float>& importance);

// Whether `type` holds these very codes, with no change but that FP32 scales become FP16.
bool has_grid_of(Type type, const QuantizedTensor& matrix);
std::string copy_rows(const QuantizedTensor& matrix, const std::vector<int32_t>& rows, Type type);

}  // namespace mantissa::gguf
