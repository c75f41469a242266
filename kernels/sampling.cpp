#include "kernels/sampling.h"

#include "kernels/backend.h"

namespace mantissa::kernels {

void sample(const Tensor& logits, const Tensor& draws, const Tensor& tokens) {
  require_tensor("sample", logits, DType::fp32, logits.elements());
  require(logits.columns() >= 1, "sample: there are no logits");
  require_tensor("sample", draws, DType::int32, logits.rows() * Draw::kWords);
  require_tensor("sample", tokens, DType::int32, logits.rows());
  launch<SamplingKernels>("sample", logits, draws, tokens)
      ->sample(logits, draws.data<Draw>(), tokens.data<int32_t>());
}

}  // namespace mantissa::kernels
