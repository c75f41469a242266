#include "kernels/paged_attention.h"

#include <cmath>

#include "kernels/backend.h"

namespace mantissa::kernels {

Tensor paged_attention(const Tensor& qkv, const PagedSpec& spec) {
  const Heads& heads = spec.heads;
  require_floating("paged attention", qkv, {qkv.rows(), heads.columns()});
  require(heads.keys > 0 && heads.queries % heads.keys == 0 && spec.pages.values.columns == heads.size,
          "paged attention: {} query heads of size {} do not fit {} key heads of size {}", heads.queries,
          heads.size, heads.keys, spec.pages.values.columns);
  require(spec.window >= 0 && std::isfinite(spec.scale), "paged attention: the window is {} and the scale {}",
          spec.window, spec.scale);
  require_tensor("paged attention", spec.rows, DType::int32, qkv.rows() * PagedRow::kWords);
  require_tensor("paged attention", spec.tables, DType::int32, spec.tables.elements());
  require_one_device("paged attention", qkv, spec.pages.keys.codes, spec.pages.values.codes);
  Tensor out = Tensor::empty({qkv.rows(), heads.query_columns()}, qkv.dtype(), qkv.device());
  launch<PagedAttentionKernels>("paged attention", qkv, spec.rows, spec.tables, out)->attend(qkv, spec, out);
  return out;
}

void copy_tokens(std::span<const TokenCopy> arrays, const Tensor& sources, const Tensor& targets) {
  require(arrays.size() <= TokenCopy::kMostArrays, "copy_tokens: {} arrays are too many", arrays.size());
  require_tensor("copy_tokens", targets, DType::int32, targets.elements());
  if (sources.defined()) require_tensor("copy_tokens", sources, DType::int32, targets.elements());
  launch<PagedAttentionKernels>("copy tokens", targets, sources)->copy(arrays, sources, targets);
}

}  // namespace mantissa::kernels
