#pragma once

#include <memory>

#include "autograd/parameter.h"
#include "core/communicator.h"
#include "core/quantized_tensor.h"
#include "kernels/attention.h"
#include "kernels/gemm.h"
#include "kernels/operands.h"
#include "precision/precision.h"
#include "precision/scale_table.h"

namespace mantissa {

// Receives the tensors of linear layers during forward and backward. It must not change them.
class LinearObserver {
 public:
  virtual ~LinearObserver() = default;

  // Called when `source` has been quantised to `matrix`. `operand` is an index into `kOperandNames`.
  virtual void rounded(const Parameter& /*weight*/, int /*operand*/, const Tensor& /*source*/,
                       const QuantizedTensor& /*matrix*/, bool /*transposed*/) {}
  // `gradient` is undefined if the observer allows fusion and an earlier kernel has quantised it.
  virtual void before_backward(Parameter& /*weight*/, const kernels::ColumnwiseOperand& /*saved_input*/,
                               const Tensor& /*gradient*/) {}
  // Called with the result of a linear layer or an embedding, and with the input of a norm.
  virtual void activation(const Parameter& /*weight*/, const Tensor& /*values*/) {}
  virtual void attention(const Tensor& /*qkv*/, const kernels::AttentionSpec& /*spec*/) {}

  // Whether the ops stay fused. A fused op may sum a bias's gradient in another order, so an observer of a
  // real training step must allow it.
  virtual bool allows_fusion() const { return false; }
};

// An input of a layer's GEMMs: either a `source` still to be quantised, or operands that an earlier kernel
// has `rounded` as the layer requested.
struct Incoming {
  Incoming(Tensor values) : source{std::move(values)} {}
  Incoming(kernels::Activated values) : source(std::move(values)) {}
  Incoming(kernels::Orientations operands) : rounded(std::move(operands)) {}

  kernels::Activated source{};
  std::optional<kernels::Orientations> rounded{};
  // Optional, and only if the layer `sums_columns`: the bias gradient, which the weight-gradient GEMM adds
  // to.
  Tensor column_sums{};
};

// A recipe bound to one weight. It decides how a linear layer's operands are quantised, and runs the layer's
// three GEMMs.
class QuantizedLinear {
 public:
  // Appends the operands that have delayed scales to `delayed`; the caller must then build `table` from that
  // list. Without `table` and `delayed`, each tensor is scaled by its current amax.
  QuantizedLinear(Parameter& weight, const Recipe& recipe, DType compute, const ScaleTable* table = nullptr,
                  std::vector<ScaleTable::Entry>* delayed = nullptr);

  // Writes x·Wᵀ + bias to `out`. If `saves` is set and the weight is trained, returns `x` quantised for the
  // weight-gradient GEMM. If `gelu` is defined, the GEMM's epilogue also writes the GELU of the result there.
  kernels::ColumnwiseOperand forward(const Incoming& x, const Parameter* bias, const Tensor& out, bool saves,
                                     const Tensor& gelu = {});
  // Writes `input_gradient` if it is defined, and adds to `weight_gradient`, by default the weight's own
  // gradient. With `slope`, the input-gradient GEMM's epilogue multiplies by the GELU's derivative.
  void backward(const Incoming& gradient, const kernels::ColumnwiseOperand& saved_input,
                const Tensor& input_gradient, const Tensor& weight_gradient = {},
                const kernels::GeluEpilogue* slope = nullptr);
  // What `forward` returns for `x` if it saves.
  kernels::ColumnwiseOperand saved_for(const Tensor& x) const;
  // How `forward` would quantise its input, and `backward` its output gradient, so that an earlier kernel can
  // do it for them. Empty if the layer needs the unquantised values.
  std::optional<kernels::OperandRequest> input_request(const Shape& shape, bool saves) const;
  std::optional<kernels::OperandRequest> gradient_request(const Shape& shape, bool for_input) const;
  // Whether the weight-gradient GEMM reads an output gradient of this dtype unquantised, and so can also sum
  // it into the bias gradient.
  bool sums_columns(DType dtype) const;

  // The number of outputs with the weight's zero padding. The result and its gradient may have this many
  // columns, of which the extra ones are zero.
  int64_t padded_outputs() const;
  // Drops the cached quantised weights and rounded bias. The cache serves all micro-batches of a step, and is
  // stale after the update.
  void forget_weights();
  // How ranks can quantise their own shards of the weight before an all-gather. Empty unless that gives
  // exactly the bytes of quantising the whole weight.
  std::optional<kernels::QuantizeRequest> request_for_slices() const;
  // The dtype in which the layer reads its weight.
  DType weight_dtype() const;
  // What the forward GEMM makes of `weight`, this rank's tensor-parallel part in that dtype: the rounded
  // values, rotated back, in FP32. All tensor-parallel ranks must call it.
  Tensor forward_grid(const Tensor& weight) const;

 private:
  struct Operand {
    OperandSpec spec;  // its block shape follows the tensor's own axes, not the GEMM's
    std::string name;  // seeds its stochastic rounding
    Rotation rotation;
    int index;  // into `kOperandNames`
    // MS-EDEN needs every value rotated, so its GEMM pads the summed axis with zeros to whole groups.
    bool pads;
    int64_t scale_entry = -1;

    // Whether a rotation or a user's quantiser runs before quantisation, which no earlier kernel can do.
    bool needs_own_pass() const { return rotation.size > 1 || spec.quantizer; }
  };

  // A tensor's operands in the two GEMMs that read it. If they are `alike`, the tensor is quantised only
  // once.
  struct Uses {
    Operand first, second;
    bool second_from_first = false;  // whether the second is quantised from the first's values
    bool alike() const {
      return first.spec == second.spec && !first.needs_own_pass() && !second.needs_own_pass();
    }
  };

  struct Wanted {
    bool first, second;
    bool batched = true;  // whether the rows come from the micro-batch, unlike a weight's
  };

  kernels::QuantizeRequest request_for(const Operand& operand, const Shape& shape, bool batched) const;
  kernels::Hadamard rotation_of(const Operand& operand) const;
  // Rotates and quantises `x` along the `axis` that the operand's GEMM sums over. Along axis 1 the result is
  // never transposed.
  kernels::ColumnwiseOperand quantize_along(int axis, Tensor x, const Operand& operand,
                                            const kernels::QuantizeRequest& request, bool batched) const;
  bool rounds_rows_apart(const Shape& shape) const;
  QuantizedTensor rows_apart(Tensor x) const;
  Tensor through_quantizer(const Tensor& x, const Operand& operand, int axis, bool batched) const;
  std::string noise_name(const Operand& operand) const;
  std::optional<kernels::OperandRequest> request(const Shape& shape, const Uses& uses, Wanted wanted) const;
  kernels::Orientations quantize(const Incoming& incoming, const Uses& uses, Wanted wanted) const;
  bool rounds_as_exported(const Uses& uses) const;
  Tensor rounded_bias(const Parameter& bias, const Tensor& out);
  QuantizedTensor operand_of(const QuantizedTensor& matrix) const;
  kernels::Orientations weights(int64_t outputs, Wanted wanted);
  QuantizedTensor as_exported(const Tensor& master) const;
  // The tensor-parallel group if the weight is split along `side`, and otherwise null. A GEMM that sums over
  // that side gives partial results, which the group must all-reduce.
  const Communicator* ranks_along(Split::Along side) const;
  // Whether the caller sums those partial results instead.
  bool leaves_sums() const;

  Parameter& weight_;
  DType compute_;
  bool straight_through_;
  std::array<bool, 3> fast_accumulation_;  // for each of the three GEMMs
  const ScaleTable* table_;
  Uses input_, weights_, gradient_;
  kernels::Orientations quantized_weights_;
  std::pair<const Parameter*, Tensor> rounded_bias_;
};

}  // namespace mantissa
