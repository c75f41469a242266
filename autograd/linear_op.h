#pragma once

// The linear op, and its fusion with the ops around it. On a GPU, fused norms and activations write a linear
// layer's quantised operands themselves, in forward and in backward.

#include "autograd/layer_ops.h"
#include "autograd/node.h"
#include "autograd/quantized_linear.h"
#include "kernels/attention.h"

namespace mantissa {

struct LinearLayer {
  Parameter& weight;
  Parameter* bias;  // optional
};

// The input of a linear layer. With fusion, its unquantised values may never be written to memory.
struct LinearInput {
  LinearInput(const Var& x) : var(x), operand(x.value()) {}

  Var var;  // receives the input gradient
  Incoming operand;
  kernels::Activation activation{};  // applied to `var` to give the operand
  bool in_epilogue = false;          // whether GEMM epilogues apply the activation and its derivative
};

Var linear(const LinearInput& x, const LinearLayer& layer);
// A linear layer followed by an activation. The result can only be the input of another linear layer.
LinearInput activated_linear(const LinearInput& x, const LinearLayer& layer,
                             const kernels::Activation& activation);

struct NormedInput {
  Var stream;
  LinearInput normed;
};

// Like `add_and_norm`, for when only the linear layer with this `weight` reads the normalised values. The
// norm can then quantise them for that layer.
NormedInput add_and_norm_for(Parameter& weight, const Var& x, const Var& branch, const NormSpec& spec);

// Normalises each query and key head of `qkv`. If tensor parallelism has dealt the heads to `ranks`, each
// sees only a part of the gains' gradients, so they sum those.
Var norm_heads(const Var& qkv, const Heads& heads, const NormSpec& queries, const NormSpec& keys,
               const Communicator* ranks);

// Lets backward fuse the quantisation of a linear layer's output gradient. It is kept in the `GradientSlot`
// of the layer's output. If only one op reads that output, the op's backward may quantise the gradient, add
// to the bias gradient, store the operands in `gradient`, and return an undefined tensor.
struct LinearResult {
  // Non-null if this input of the op whose backward is running is a linear layer's output that no other op
  // reads.
  static LinearResult* behind_input(size_t input);

  // How to quantise the output gradient. Empty if the layer needs the unquantised gradient.
  std::optional<kernels::OperandRequest> request() const;
  // The result's gradient as the layer's backward takes it. This also sees to the bias's gradient.
  Incoming incoming(const Tensor& arrived);

  std::shared_ptr<QuantizedLinear> layer;
  Parameter* bias;
  Shape shape;
  bool wants_input_gradient, has_epilogues;
  std::optional<kernels::Orientations> gradient{};
};

Var activate(const Var& x, const kernels::Activation& activation);

kernels::AttentionSpec attention_spec(const Heads& heads, const AttentionOptions& options);

}  // namespace mantissa
