#include "models/hf/module_change.h"

#include "autograd/ops.h"
#include "kernels/elementwise.h"
#include "kernels/gemm.h"
#include "kernels/layout.h"

namespace mantissa {

void ModuleChange::apply(const WeightFiles& files, const Tensor& values) const {
  const auto read = [&](const StoredTensor& stored) {
    return kernels::converted(files.read(stored), DType::fp32);
  };
  if (whole)
    kernels::convert(is_transposed ? kernels::transpose(files.read(*whole), 0, 1) : files.read(*whole),
                     values);
  const Tensor rows = tokens.empty() ? Tensor() : read(token_rows);
  for (int64_t index = 0; const int64_t token : tokens)
    values.slice(token, 1).copy_from(rows.slice(index++, 1));
  if (added_bias)
    values.copy_from((values + Var(read(*added_bias)) * static_cast<float>(bias_scale)).value());
  if (!pair) return;
  const QuantizedTensor down =
      QuantizedTensor::plain((Var(read(pair->down)) * static_cast<float>(pair->scale)).value());
  const QuantizedTensor up = QuantizedTensor::plain(read(pair->up));
  is_embedding
      ? kernels::gemm(down, up, values, {.transpose_a = true, .transpose_b = true, .accumulate = true})
      : kernels::gemm(up, down, values, {.accumulate = true});
  if (!magnitudes) return;
  const int inputs = is_embedding ? 0 : 1;
  const Var factors = read(*magnitudes) / sqrt(sum(Var(values) * values, inputs));
  values.copy_from((values * reshape(factors, values.shape().with(inputs, 1))).value());
}

}  // namespace mantissa
