#pragma once

// Makes a class in `mantissa::cuda` the CUDA backend of a kernel family.
// NOLINTBEGIN(bugprone-macro-parentheses): the arguments name classes
#define MANTISSA_IMPLEMENT_ON_CUDA(Family, Implementation)                   \
  const mantissa::kernels::Family& mantissa::kernels::Family::cuda() {       \
    static const auto* const kInstance = new mantissa::cuda::Implementation; \
    return *kInstance;                                                       \
  }
// NOLINTEND(bugprone-macro-parentheses)
