#include "kernels/lean.h"

#include "kernels/backend.h"

namespace mantissa::kernels {
namespace {

Launch<LeanKernels> launch_on(const char* name, const LeanArray& array, const Tensor& values) {
  const int64_t count = array.codes.elements();
  require(count % LeanArray::kGroup == 0, "{}: {} values are not whole groups", name, count);
  require_tensor(name, array.codes, DType::u8, count);
  require_tensor(name, values, DType::fp32, count);
  array.form == LeanArray::Form::weights
      ? require_tensor(name, array.coarse, array.coarse.dtype() == DType::fp16 ? DType::fp16 : DType::bf16,
                       count)
      : require_tensor(name, array.coarse, DType::fp32, count / LeanArray::kGroup);
  return launch<LeanKernels>(name, values, array.codes, array.coarse);
}

}  // namespace

void encode_lean(const Tensor& values, const LeanArray& array) {
  launch_on("encode lean state", array, values)->encode(values, array);
}

void decode_lean(const LeanArray& array, const Tensor& values) {
  launch_on("decode lean state", array, values)->decode(array, values);
}

}  // namespace mantissa::kernels
