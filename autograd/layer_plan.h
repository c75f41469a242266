#pragma once

#include <memory>

#include "autograd/parameter.h"
#include "autograd/precision.h"
#include "autograd/scale_table.h"
#include "core/quantized_tensor.h"

namespace mantissa {

// A recipe bound to one weight: the only place where a linear layer's operands are rounded and multiplied.
class LayerPlan {
 public:
  // Appends the operands that have delayed scales to `delayed`, from which `table` is then to be built.
  LayerPlan(Parameter& weight, const Recipe& recipe, DType compute, const ScaleTable* table,
            std::vector<ScaleTable::Entry>& delayed);

  // Writes x·Wᵀ + bias. If `saves`, returns `x` as the weight gradient will need it, packed.
  QuantizedTensor forward(const Tensor& x, const Tensor& bias, const Tensor& out, bool saves);
  // Adds to the weight's gradient, and writes the input's unless that is undefined.
  void backward(const Tensor& gradient, const QuantizedTensor& saved_input, const Tensor& input_gradient);

  // The quantised weights serve every pass of a step, and are void after it.
  void forget_weights();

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

  QuantizedTensor quantize(const Tensor& x, const Operand& operand, bool batched = true) const;
  const QuantizedTensor& forward_weight();
  const QuantizedTensor& backward_weight();

  Parameter& weight_;
  DType compute_;
  const ScaleTable* table_;
  Uses input_, weights_, gradient_;
  QuantizedTensor forward_weight_, backward_weight_;
};

}  // namespace mantissa
