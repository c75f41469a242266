#include "kernels/random.h"

#include <cmath>

#include "core/codec.h"
#include "kernels/backend.h"

namespace mantissa::kernels {

void fill_normal(const Tensor& out, float deviation, const Noise& noise) {
  require_tensor("normal", out, DType::fp32, out.elements());
  launch<RandomKernels>("normal", out)->fill_normal(out, deviation, noise);
}

Tensor dropout(const Tensor& x, float rate, const Noise& noise) {
  require_floating("dropout", x);
  require(rate >= 0 && rate <= 1, "dropout: the rate {} is not from 0 to 1", rate);
  constexpr int32_t kDraws = 1 << kNoiseBits;
  const auto threshold = static_cast<int32_t>(std::lround(rate * kDraws));
  const float scale = kDraws / static_cast<float>(larger(kDraws - threshold, 1));
  Tensor out = empty_like(x);
  launch<RandomKernels>("dropout", x, out)->dropout(x, threshold, scale, noise, out);
  return out;
}

}  // namespace mantissa::kernels
