#pragma once

#include <cstdint>
#include <string_view>

namespace mantissa {

// How a tensor stores its elements. Formats below 16 bits are packed into `u8` by `QuantizedTensor`.
enum class DType : uint8_t { fp32, bf16, fp16, int32, u8 };

constexpr bool is_floating(DType dtype) { return dtype <= DType::fp16; }

constexpr int64_t size_of(DType dtype) {
  if (dtype == DType::u8) return 1;
  return dtype == DType::bf16 || dtype == DType::fp16 ? 2 : 4;
}

constexpr std::string_view name_of(DType dtype) {
  switch (dtype) {
    case DType::fp32: return "fp32";
    case DType::bf16: return "bf16";
    case DType::fp16: return "fp16";
    case DType::int32: return "int32";
    case DType::u8: return "u8";
  }
  return {};
}

}  // namespace mantissa
