#pragma once

#include <string>

namespace mantissa::cpu {

struct Description {
  std::string name;
  std::string vectors;  // the instruction set that the kernels use
  std::string bf16;     // "none" without such instructions
  std::string onednn;   // its version
};

Description describe();

}  // namespace mantissa::cpu
