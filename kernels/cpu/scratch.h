#pragma once

#include <array>
#include <concepts>
#include <cstdint>

#include "core/host_device.h"

namespace mantissa::cpu {

// This thread's working memory, grown to `floats`. It keeps its address, and so its place in the cache.
float* thread_memory(int64_t floats);

// Aligned arrays of the given lengths, uninitialised, and valid until this thread asks again.
template <std::integral... Lengths>
std::array<float*, sizeof...(Lengths)> scratch(Lengths... lengths) {
  constexpr int64_t kAlignment = 16;
  float* next = thread_memory((round_up(lengths, kAlignment) + ...));
  const auto take = [&](int64_t length) { return (next += length) - length; };
  return {take(round_up(lengths, kAlignment))...};
}

}  // namespace mantissa::cpu
