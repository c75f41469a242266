#include "tests/support/tiny_training.h"

namespace mantissa::test {

Batch learnable_batch(int64_t samples, unsigned seed) {
  constexpr int32_t kVocabulary = kTinyGpt2.vocab;
  Batch batch{random_ids({samples, kTinyGpt2.context}, kVocabulary, seed, Device::cpu)};
  batch.targets = batch.inputs.clone();
  for (int32_t& target : batch.targets.ints()) target = (7 * target + 3) % kVocabulary;
  return batch;
}

Doubles weights_of(const Module& module) {
  Doubles all;
  for (const Parameter* parameter : module.parameters()) {
    for (const float value : parameter->gathered().to_floats()) all.push_back(value);
  }
  return all;
}

Var poison_gradient(const Var& x, float poison) {
  return record("poison", x.value(), {x}, [poison](const Tensor& gradient) {
    std::vector<float> values = gradient.to_floats();
    values[0] = poison;
    return std::vector{tensor_of(gradient.shape(), values)};
  });
}

}  // namespace mantissa::test
