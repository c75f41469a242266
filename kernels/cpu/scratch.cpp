#include "kernels/cpu/scratch.h"

#include "core/tensor.h"

namespace mantissa::cpu {

float* thread_memory(int64_t floats) {
  thread_local Tensor memory;
  if (!memory.defined() || memory.elements() < floats) {
    memory = {};
    memory = Tensor::empty({floats});
  }
  return memory.data<float>();
}

}  // namespace mantissa::cpu
