#pragma once

#include "autograd/parameter.h"
#include "kernels/elementwise.h"

namespace mantissa {

Var activate(const Var& x, const kernels::Activation& activation);

// linear(activate(x)), with the same bits. On a GPU the activation's result is quantised without being
// stored.
Var activated_linear(const Var& x, const kernels::Activation& activation, Parameter& weight, Parameter* bias);

}  // namespace mantissa
