#include "autograd/rounded_attention.h"

#include <numeric>

#include "autograd/node.h"
#include "autograd/ops.h"
#include "autograd/precision_plan.h"
#include "autograd/rotation.h"
#include "core/check.h"
#include "core/function_ref.h"
#include "kernels/layout.h"
#include "kernels/reduce.h"
#include "kernels/softmax.h"

namespace mantissa {
namespace {

// Indices into `AttentionRecipe::products`.
enum Product : uint8_t { scores, output, value_gradient, probability_gradient, query_gradient, key_gradient };

Tensor turned(const Tensor& heads) { return kernels::transpose(heads, 1, 2); }

// One sequence's attention. Its tensors are [query heads, tokens, ...], with the keys and values repeated for
// the heads that share them. Backward makes this object again, and so gets forward's rounded probabilities.
class Sequence {
 public:
  struct Call {
    Tensor qkv;
    kernels::AttentionSpec spec;
    AttentionRecipe recipe;
    RandomState random;
    Tensor non_finite;
  };

  Sequence(const Call& call, int64_t index)
      : call_(call),
        heads_(call.spec.heads),
        index_(index),
        tokens_(call.qkv.shape()[1]),
        queries_(by_head(call.qkv, 0, heads_.queries)),
        keys_(by_head(call.qkv, heads_.query_columns(), heads_.keys)),
        values_(by_head(call.qkv, heads_.query_columns() + heads_.key_columns(), heads_.keys)) {
    if (call.recipe.smooth_keys)
      keys_ = (keys_ - reshape(mean(keys_, 1), {heads_.queries, 1, heads_.size})).value();
    const Tensor seen = mask();
    // The lowest finite score, unlike -∞, gives no NaN in a row that sees nothing.
    const Var masked =
        where(seen, multiply(scores, queries_, keys_) * call.spec.score_scale(), -kLargestFloat);
    probabilities_ = (softmax(masked) * seen).value();
  }

  // [tokens, query columns]
  Tensor forward() const {
    return by_token(multiply(output, probabilities_, turned(values_)), heads_.queries);
  }

  // The gradient of this sequence's rows of `qkv`, from that of the whole batch's result.
  Tensor backward(const Tensor& gradient) const {
    const Tensor at_output = by_head(gradient, 0, heads_.queries);
    const Tensor at_scores =
        (kernels::softmax_backward(probabilities_, multiply(probability_gradient, at_output, values_)) *
         call_.spec.score_scale())
            .value();
    return concatenate(
               {by_token(multiply(query_gradient, at_scores, turned(keys_)), heads_.queries),
                by_token(multiply(key_gradient, turned(at_scores), turned(queries_)), heads_.keys),
                by_token(multiply(value_gradient, turned(probabilities_), turned(at_output)), heads_.keys)},
               1)
        .value();
  }

 private:
  Tensor by_head(const Tensor& batch, int64_t first_column, int64_t heads) const {
    const Var columns = slice(batch.slice(index_, 1), 2, first_column, heads * heads_.size);
    const Tensor apart = kernels::transpose(columns.value().reshape({tokens_, heads, heads_.size}), 0, 1);
    return kernels::expand(apart.reshape({heads, 1, tokens_, heads_.size}),
                           {heads, heads_.queries / heads, tokens_, heads_.size})
        .reshape({heads_.queries, tokens_, heads_.size});
  }

  // The reverse of `by_head`, which sums over the heads that share one.
  Tensor by_token(const Tensor& x, int64_t heads) const {
    const Tensor summed = kernels::sum(x.reshape({heads, heads_.queries / heads, tokens_, heads_.size}), 1);
    return kernels::transpose(summed, 0, 1).reshape({tokens_, heads * heads_.size});
  }

  // [tokens, tokens], with ones where the row's query sees the column's key.
  Tensor mask() const {
    const kernels::AttentionSpec& spec = call_.spec;
    std::vector<float> positions(tokens_);
    std::iota(positions.begin(), positions.end(), 0.0F);
    const Tensor keys = Tensor::from_floats({tokens_}, positions).to(queries_.device()),
                 queries = keys.reshape({tokens_, 1});
    Var seen = spec.causal ? keys <= queries : keys + queries >= 0;
    if (spec.window > 0) seen = seen * (queries - keys < static_cast<float>(spec.window));
    if (spec.document_starts.defined()) {
      const Tensor starts =
          spec.document_starts.flat().slice(index_ * tokens_, tokens_).reshape({tokens_, 1});
      seen = seen * ((Var(keys >= starts) + eq(keys, queries)) > 0);
    }
    return (spec.key_mask.defined() ? seen * spec.key_mask.slice(index_, 1) : seen).value();
  }

  // a · bᵀ for each head, in FP32.
  Tensor multiply(Product product, const Tensor& a, const Tensor& b) const {
    const GemmSpec gemm = call_.recipe.products()[product];
    const std::string name =
        fmt::format("attention/{}/{}", call_.random.noisy_ops, kAttentionProductNames[product]);
    const kernels::Hadamard rotation = matrix_of(gemm.rotation, call_.random, name);
    const auto rounded = [&](const Tensor& x, int64_t head, const OperandSpec& operand, Noise noise) {
      const Tensor matrix = x.slice(head, 1).matrix();
      noise.first = ((call_.random.first_sample + index_) * heads_.queries + head) * matrix.elements();
      return kernels::quantize(rotation.size > 1 ? kernels::hadamard(matrix, 1, rotation) : matrix,
                               operand.format, {operand.rounding, noise, call_.non_finite});
    };
    const Noise left = call_.random.noise(name + "/left"), right = call_.random.noise(name + "/right");
    Tensor out = Tensor::empty({heads_.queries, a.shape()[1], b.shape()[1]}, DType::fp32, a.device());
    for (int64_t head = 0; head < heads_.queries; ++head) {
      kernels::gemm(rounded(a, head, gemm.left, left), rounded(b, head, gemm.right, right),
                    out.slice(head, 1).matrix(),
                    {.transpose_b = true, .fast_accumulation = gemm.fast_accumulation});
    }
    return out;
  }

  const Call& call_;
  Heads heads_;
  int64_t index_, tokens_;
  Tensor queries_, keys_, values_, probabilities_;
};

// Fills a tensor like `qkv`, but with `columns`, sequence by sequence.
Tensor for_each_sequence(const Sequence::Call& call, int64_t columns,
                         FunctionRef<Tensor(const Sequence&)> rows_of) {
  const Tensor& qkv = call.qkv;
  Tensor out = Tensor::empty(qkv.shape().with(-1, columns), qkv.dtype(), qkv.device());
  for (int64_t index = 0; out.elements() > 0 && index < qkv.shape()[0]; ++index)
    kernels::convert(rows_of(Sequence(call, index)), out.slice(index, 1).matrix());
  return out;
}

}  // namespace

Var rounded_attention(const Var& qkv, const kernels::AttentionSpec& spec, const AttentionRecipe& recipe) {
  kernels::check_attention(qkv.value(), spec);
  ForwardContext& context = current_context();
  const Sequence::Call call{qkv.value(), spec, recipe, context.random,
                            context.precision.plan->scales().non_finite()};
  ++context.random.noisy_ops;
  return record(
      "attention",
      for_each_sequence(call, spec.heads.query_columns(),
                        [](const Sequence& sequence) { return sequence.forward(); }),
      {qkv}, [call](const Tensor& gradient) {
        return std::vector{for_each_sequence(
            call, call.qkv.columns(), [&](const Sequence& sequence) { return sequence.backward(gradient); })};
      });
}

}  // namespace mantissa
