#include "inference/sampling.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "core/check.h"
#include "core/philox.h"
#include "inference/sequence.h"

namespace mantissa {

void Sampling::validate() const {
  require(temperature >= 0 && std::isfinite(temperature),
          "`temperature` must be 0, for the likeliest token, or more, not {}", temperature);
  require(top_k >= 0, "`top_k` must be 0, for all tokens, or more, not {}", top_k);
  require(top_p > 0 && top_p <= 1, "`top_p` must be above 0 and at most 1, not {}", top_p);
}

kernels::Draw draw_of(const Sampling& sampling, int64_t index) {
  const uint64_t bits = RandomStream::named(sampling.seed, "sampling").bits64(index);
  return {sampling.temperature, sampling.top_k, sampling.top_p, static_cast<double>(bits >> 11) * 0x1p-53};
}

Tensor as_tensor(std::span<const kernels::Draw> draws) {
  Tensor words = Tensor::empty({std::ssize(draws), kernels::Draw::kWords}, DType::int32);
  std::ranges::copy(draws, words.data<kernels::Draw>());
  return words;
}

int32_t Sampling::choose(std::span<const float> logits, int64_t index) const {
  const Tensor token = Tensor::empty({1}, DType::int32);
  kernels::sample(Tensor::from_floats({std::ssize(logits)}, {logits.begin(), logits.end()}),
                  as_tensor(std::array{draw_of(*this, index)}), token);
  if (token.ints()[0] == kernels::kNoToken) throw Error(with_settings(kNonFiniteLogits));
  return token.ints()[0];
}

}  // namespace mantissa
