#pragma once

#include "core/tensor.h"

namespace mantissa::kernels {

// How one row's token is drawn. The first three fields are those of `Sampling`.
struct Draw {
  static constexpr int64_t kWords = 8;

  double temperature;
  int64_t top_k;
  double top_p;
  // From [0, 1). It picks from the cumulative distribution, in which the tokens are ordered by likelihood if
  // top-k or top-p applies, and otherwise by id.
  double uniform;
};

constexpr int32_t kNoToken = -1;

// Writes a token to the int32 `tokens` for each row of the FP32 `logits`, or `kNoToken` if the row is not
// finite. `draws` is int32 [rows, Draw::kWords].
void sample(const Tensor& logits, const Tensor& draws, const Tensor& tokens);

class SamplingKernels {
 public:
  static const SamplingKernels& cpu();
  static const SamplingKernels& cuda();
  virtual ~SamplingKernels() = default;

  virtual void sample(const Tensor& logits, const Draw* draws, int32_t* tokens) const = 0;
};

}  // namespace mantissa::kernels
