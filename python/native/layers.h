#pragma once

#include <deque>

#include "autograd/forward_context.h"
#include "autograd/precision_plan.h"
#include "core/function_ref.h"

namespace mantissa::python {

struct LayerShape {
  std::string name;
  int64_t outputs, inputs;
};

// What a layer's call depends on, apart from its tensors.
struct Call {
  size_t layer;
  int64_t step;  // the optimiser's, from 1, which selects the recipe
  int64_t draw;  // seeds the noise
  int64_t rank;  // each rank of a data-parallel job takes other noise
  bool trains_weight, trains_bias, wants_input_gradient;

  bool trains() const { return trains_weight || trains_bias || wants_input_gradient; }
};

// The linear layers of a model whose parameters another framework keeps. Each call borrows them, so nothing
// here can go stale when they are updated or loaded.
class Layers : ParameterOwner {
 public:
  struct Forward {
    Tensor result;
    kernels::ColumnwiseOperand input;  // for the weight gradient
    Tensor non_finite;                 // a word that is not zero if rounding met such a value
  };
  struct Backward {
    Tensor input, weight, bias;  // the gradients, where the call wants them
    Tensor non_finite;           // in either direction
  };

  Layers(const Precision& precision, const std::vector<LayerShape>& shapes, Device device, uint64_t seed);

  // `bias` may be undefined. The result has the precision's dtype of activations.
  Forward forward(const Call& call, const Tensor& x, const Tensor& weight, const Tensor& bias);
  Backward backward(const Call& call, const Forward& forward, const Tensor& weight, const Tensor& gradient,
                    DType input_dtype);

  // The FP32 weights after the pull and OsciReset of that step in a run of `steps`. Undefined if neither
  // acts.
  Tensor settled(const Call& call, const Tensor& weight, double lr, int64_t steps);
  // Moves the delayed scales on to the next step.
  void commit_scales();

  // Runs `work` on the layer's parameter, which holds `weight` meanwhile.
  void with_weight(const Call& call, const Tensor& weight, FunctionRef<void(Parameter&)> work);
  const PrecisionPlan& plan() const { return plan_; }

 private:
  struct Layer {
    Layer(ParameterOwner* owner, const LayerShape& shape);

    Parameter weight, bias;
    std::array<Tensor, 3> oscillation{};  // OsciReset's arrays
  };

  const std::vector<Parameter*>& declare(const std::vector<LayerShape>& shapes);

  std::deque<Layer> layers_;
  PrecisionPlan plan_;
  Device device_;
  uint64_t seed_;
};

}  // namespace mantissa::python
