#pragma once

#include <string_view>

#include "core/host_device.h"

namespace mantissa {

struct PhiloxWords {
  uint32_t a, b, c, d;
};

MANTISSA_HOST_DEVICE uint32_t high_product(uint32_t a, uint32_t b) {
#ifdef __CUDA_ARCH__
  return __umulhi(a, b);  // one instruction shorter than the portable form below
#else
  return static_cast<uint32_t>(uint64_t{a} * b >> 32);
#endif
}

constexpr int kPhiloxRounds = 10;
constexpr uint32_t kPhiloxFirstFactor = 0xD2511F53, kPhiloxSecondFactor = 0xCD9E8D57;
constexpr uint32_t kPhiloxLowStep = 0x9E3779B9, kPhiloxHighStep = 0xBB67AE85;  // of the key, in each round

// Philox4x32-10 (Salmon and others, 2011): a keyed permutation of a 128-bit counter.
MANTISSA_HOST_DEVICE PhiloxWords philox(PhiloxWords x, uint64_t key) {
  auto low_key = static_cast<uint32_t>(key);
  auto high_key = static_cast<uint32_t>(key >> 32);
#ifndef __CUDACC__
#pragma GCC unroll 10
#endif
  for (int round = 0; round < kPhiloxRounds; ++round) {
    x = {high_product(kPhiloxSecondFactor, x.c) ^ x.b ^ low_key, kPhiloxSecondFactor * x.c,
         high_product(kPhiloxFirstFactor, x.a) ^ x.d ^ high_key, kPhiloxFirstFactor * x.a};
    low_key += kPhiloxLowStep;
    high_key += kPhiloxHighStep;
  }
  return x;
}

// Counter-based random numbers: each draw is a function of a seed, a name, a step and an index. Callers index
// by the position in the whole batch or weight, so that draws do not depend on how the work is split over
// threads, micro-batches or ranks.
struct RandomStream {
  static constexpr int kNoisePerBlock = 8;

  uint64_t key = 0;
  uint64_t step = 0;

  static RandomStream named(uint64_t seed, std::string_view name, uint64_t step = 0) {
    uint64_t hash = 0xCBF29CE484222325U;  // FNV-1a
    for (const char letter : name) hash = (hash ^ static_cast<uint8_t>(letter)) * 0x100000001B3U;
    return {RandomStream{seed, 0}.bits64(hash), step};
  }

  MANTISSA_HOST_DEVICE PhiloxWords block(uint64_t index) const {
    return philox({static_cast<uint32_t>(index), static_cast<uint32_t>(index >> 32),
                   static_cast<uint32_t>(step), static_cast<uint32_t>(step >> 32)},
                  key);
  }

  MANTISSA_HOST_DEVICE uint64_t bits64(uint64_t index) const {
    const PhiloxWords words = block(index);
    return words.a | uint64_t{words.b} << 32;
  }

  // Returns 16 random bits for one element. A Philox block serves eight elements, in little-endian order.
  MANTISSA_HOST_DEVICE uint32_t noise(uint64_t element) const {
    return noise_in(block(element / kNoisePerBlock), element);
  }

  MANTISSA_HOST_DEVICE static uint32_t noise_in(const PhiloxWords& words, uint64_t element) {
    const uint32_t first_pair = (element & 2) == 0 ? words.a : words.b;
    const uint32_t second_pair = (element & 2) == 0 ? words.c : words.d;
    return (((element & 4) == 0 ? first_pair : second_pair) >> (16 * (element & 1))) & 0xFFFFU;
  }
};

// The draws of one tensor: element i takes draw `first + i` of the stream.
struct Noise {
  RandomStream stream{};
  int64_t first = 0;
  // If set, GPU kernels read the step from this address, so each replay of a CUDA graph gets new draws.
  const uint64_t* step_on_device = nullptr;

  MANTISSA_HOST_DEVICE RandomStream current() const {
    return {stream.key, step_on_device != nullptr ? *step_on_device : stream.step};
  }
};

}  // namespace mantissa
