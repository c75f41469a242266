#include "kernels/attention.h"

#include "kernels/backend.h"

namespace mantissa::kernels {
namespace {

void check_heads(const Tensor& qkv, const Heads& heads) {
  require_floating("attention", qkv);
  require(heads.size > 0 && heads.keys > 0 && heads.queries > 0 && heads.queries % heads.keys == 0,
          "attention: {} query heads of size {} cannot share {} key heads", heads.queries, heads.size,
          heads.keys);
  require(qkv.shape().rank() == 3 && qkv.columns() == heads.columns(),
          "attention: needs the shape [batch, tokens, {}], not {}", heads.columns(), qkv.shape());
}

// The FLOPs of forward's two matrix products. Backward has five.
double flops_of(const Tensor& qkv, const AttentionSpec& spec) {
  const double keys = static_cast<double>(qkv.shape()[1]) / (spec.causal ? 2 : 1);
  return 4 * keys * static_cast<double>(qkv.rows() * spec.heads.query_columns());
}

void check_rotation(const Tensor& qkv, const Heads& heads, const Tensor& cos_sin) {
  check_heads(qkv, heads);
  require(heads.size % 2 == 0, "rope: the head size {} is odd", heads.size);
  const bool by_row = cos_sin.shape().rank() == 3 && cos_sin.shape()[0] > 1;
  require_tensor("rope", cos_sin, DType::fp32, (by_row ? qkv.rows() : qkv.shape()[1]) * heads.size);
}

// The kernels repeat the table for each sequence, so with a table for every row the batch is one long
// sequence.
Tensor as_long_as(const Tensor& cos_sin, const Heads& heads, const Tensor& qkv) {
  return cos_sin.elements() == qkv.shape()[1] * heads.size ? qkv
                                                           : qkv.reshape({1, qkv.rows(), qkv.columns()});
}

}  // namespace

void check_attention(const Tensor& qkv, const AttentionSpec& spec) {
  check_heads(qkv, spec.heads);
  if (spec.key_mask.defined()) {
    require_floating("attention's key mask", spec.key_mask, qkv.shape().without(-1));
    require_tensor("attention's key mask", spec.key_mask, DType::fp32, qkv.rows());
  }
  require(spec.window >= 0 && std::isfinite(spec.score_scale()),
          "attention: the window is {} and the scale {}", spec.window, spec.score_scale());
  require(spec.causal || (spec.window == 0 && !spec.document_starts.defined()),
          "attention: a window or documents need causal attention");
  if (spec.document_starts.defined())
    require_tensor("attention's document starts", spec.document_starts, DType::int32, qkv.rows());
}

AttentionOutputs attention(const Tensor& qkv, const AttentionSpec& spec) {
  check_attention(qkv, spec);
  const Shape& shape = qkv.shape();
  AttentionOutputs out{Tensor::empty(shape.with(-1, spec.heads.query_columns()), qkv.dtype(), qkv.device()),
                       Tensor::empty({shape[0], spec.heads.queries, shape[1]}, DType::fp32, qkv.device())};
  launch<AttentionKernels>({"attention", flops_of(qkv, spec)}, qkv, spec.key_mask, spec.document_starts,
                           out.values)
      ->forward(qkv, spec, out);
  return out;
}

AttentionOutputs kept_for_backward(const AttentionOutputs& out) {
  const bool with_values = backend<AttentionKernels>(out.values.device()).backward_reads_values();
  return {with_values ? out.values : Tensor(), out.log_weights};
}

Tensor attention_backward(const Tensor& qkv, const AttentionOutputs& kept, const Tensor& gradient,
                          const AttentionSpec& spec) {
  check_heads(qkv, spec.heads);
  require_floating("attention", gradient, qkv.shape().with(-1, spec.heads.query_columns()));
  require_tensor("attention", kept.log_weights, DType::fp32, qkv.rows() * spec.heads.queries);
  if (backend<AttentionKernels>(qkv.device()).backward_reads_values())
    require_tensor("attention", kept.values, qkv.dtype(), gradient.elements());
  Tensor out = empty_like(qkv);
  launch<AttentionKernels>({"attention backward", 2.5 * flops_of(qkv, spec)}, qkv, kept.values,
                           kept.log_weights, gradient, out)
      ->backward(qkv, kept, gradient, spec, out);
  return out;
}

std::string attention_path(const Shape& sequences, DType dtype, const AttentionSpec& spec, Device device) {
  return backend<AttentionKernels>(device).path(sequences, dtype, spec);
}

Tensor rotate(const Tensor& qkv, const Heads& heads, const Tensor& cos_sin, bool inverse) {
  check_rotation(qkv, heads, cos_sin);
  Tensor out = empty_like(qkv);
  launch<AttentionKernels>("rope", qkv, cos_sin, out)
      ->rotate(as_long_as(cos_sin, heads, qkv), heads, cos_sin, inverse, out);
  return out;
}

Orientations rotate_back(const Tensor& gradient, const Heads& heads, const Tensor& cos_sin,
                         const OperandRequest& request) {
  check_rotation(gradient, heads, cos_sin);
  const RowCast cast =
      request.column_sums.defined() ? RowCast() : request.row_cast(gradient, gradient.dtype());
  if (!cast.defined() || !backend<AttentionKernels>(gradient.device()).fuses(gradient, heads, cos_sin, cast))
    return request.from({rotate(gradient, heads, cos_sin, true)});
  launch<AttentionKernels>("rope", gradient, cos_sin, cast.matrix.codes)
      ->rotate_back(as_long_as(cos_sin, heads, gradient), heads, cos_sin, cast);
  return request.from_cast(cast);
}

}  // namespace mantissa::kernels
