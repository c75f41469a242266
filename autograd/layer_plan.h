#pragma once

#include <memory>

#include "autograd/parameter.h"
#include "autograd/precision.h"
#include "autograd/scale_table.h"
#include "core/communicator.h"
#include "core/quantized_tensor.h"

namespace mantissa {

// Sees what the layers of a pass do, and changes nothing.
class LayerWatch {
 public:
  virtual ~LayerWatch() = default;

  // `operand` counts the left and right ones of the three GEMMs.
  virtual void rounded(const Parameter& /*weight*/, int /*operand*/, const Tensor& /*source*/,
                       const QuantizedTensor& /*matrix*/, bool /*transposed*/) {}
  virtual void before_backward(Parameter& /*weight*/, const kernels::SummedOverRows& /*saved_input*/,
                               const Tensor& /*gradient*/) {}
};

// A recipe bound to one weight: the only place where a linear layer's operands are rounded and multiplied.
class LayerPlan {
 public:
  // Appends the operands that have delayed scales to `delayed`, from which `table` is then to be built.
  // Without the two, each tensor is scaled by its own amax.
  LayerPlan(Parameter& weight, const Recipe& recipe, DType compute, const ScaleTable* table = nullptr,
            std::vector<ScaleTable::Entry>* delayed = nullptr);

  // Writes x·Wᵀ + bias. If `saves` and the weight is trained, returns `x` as the weight gradient will need
  // it, packed.
  kernels::SummedOverRows forward(const kernels::Activated& x, const Tensor& bias, const Tensor& out,
                                  bool saves);
  // Writes the input's gradient unless that is undefined. Adds to `weight_gradient`, by default the weight's
  // own.
  void backward(const Tensor& gradient, const kernels::SummedOverRows& saved_input,
                const Tensor& input_gradient, const Tensor& weight_gradient = {});

  // The results and their gradients may also have this many columns, of which the extra ones are zero.
  int64_t padded_outputs() const;
  // The quantised weights serve every pass of a step, and are void after it.
  void forget_weights();
  // Set if quantising any slices of the weight in this way gives the codes, and the bytes, of the whole.
  std::optional<kernels::Reading> reading_by_slices() const;

 private:
  struct Operand {
    OperandSpec spec;  // with its blocks turned to how the tensor is stored
    std::string name;  // seeds its stochastic rounding
    Rotation rotation;
    int index;  // among the six
    int64_t scale_entry = -1;
  };

  // A tensor's two uses. Where they agree, it is quantised once.
  struct Uses {
    Operand first, second;
    bool alike() const {
      return first.spec == second.spec && first.rotation.size == 1 && second.rotation.size == 1;
    }
  };

  struct Wanted {
    bool first, second;
    bool batched = true;  // whether the rows are this pass's samples
  };

  kernels::Reading reading_of(const Operand& operand, const Shape& shape, bool batched) const;
  // What the operand is rounded from; its GEMM sums over `axis`.
  Tensor rotated(const Tensor& x, const Operand& operand, int axis) const;
  kernels::Orientations quantize(const kernels::Activated& x, const Uses& uses, Wanted wanted) const;
  QuantizedTensor operand_of(const QuantizedTensor& matrix) const;
  kernels::Orientations weights(int64_t outputs, Wanted wanted);
  QuantizedTensor as_exported(const Tensor& master) const;
  // The ranks whose partial results make up that of a GEMM which sums over this side of the weight, if any.
  const Communicator* ranks_along(Split::Along side) const;

  Parameter& weight_;
  DType compute_;
  bool straight_through_;
  const ScaleTable* table_;
  Uses input_, weights_, gradient_;
  kernels::Orientations quantized_weights_;
};

}  // namespace mantissa
