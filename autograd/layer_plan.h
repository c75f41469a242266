#pragma once

#include <memory>

#include "autograd/parameter.h"
#include "autograd/precision.h"
#include "autograd/scale_table.h"
#include "core/communicator.h"
#include "core/quantized_tensor.h"

namespace mantissa {

// A recipe bound to one weight: the only place where a linear layer's operands are rounded and multiplied.
class LayerPlan {
 public:
  // Appends the operands that have delayed scales to `delayed`, from which `table` is then to be built.
  LayerPlan(Parameter& weight, const Recipe& recipe, DType compute, const ScaleTable* table,
            std::vector<ScaleTable::Entry>& delayed);

  // Writes x·Wᵀ + bias. If `saves`, returns `x` as the weight gradient will need it, packed.
  kernels::SummedOverRows forward(const kernels::Activated& x, const Tensor& bias, const Tensor& out,
                                  bool saves);
  // Adds to the weight's gradient, and writes the input's unless that is undefined.
  void backward(const Tensor& gradient, const kernels::SummedOverRows& saved_input,
                const Tensor& input_gradient);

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
    int64_t scale_entry = -1;
  };

  // A tensor's two uses. Where they agree, it is quantised once.
  struct Uses {
    Operand first, second;
    bool alike() const { return first.spec == second.spec; }
  };

  struct Wanted {
    bool first, second;
    bool batched = true;  // whether the rows are this pass's samples
  };

  kernels::Reading reading_of(const Operand& operand, const Shape& shape, bool batched) const;
  kernels::Orientations quantize(const kernels::Activated& x, const Uses& uses, Wanted wanted) const;
  kernels::Orientations weights(int64_t outputs, Wanted wanted);
  // The ranks whose partial results make up that of a GEMM which sums over this side of the weight, if any.
  const Communicator* ranks_along(Split::Along side) const;

  Parameter& weight_;
  DType compute_;
  const ScaleTable* table_;
  Uses input_, weights_, gradient_;
  kernels::Orientations quantized_weights_;
};

}  // namespace mantissa
