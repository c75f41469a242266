#pragma once

// Linear layers with their fusions. An adapter reads its layer's input too, and so turns them off.

#include "autograd/linear_op.h"
#include "nn/layers.h"

namespace mantissa {

Var project(Linear& layer, const LinearInput& x);
Var mlp(Linear& in, const kernels::Activation& activation, Linear& out, const LinearInput& x);

}  // namespace mantissa
