#pragma once

namespace mantissa::emulator {

// As `cudaSetDevice` left it.
int current_gpu();

}  // namespace mantissa::emulator
