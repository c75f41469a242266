#pragma once

#include "nn/module.h"
#include "tests/support/expectations.h"

namespace mantissa::test {

using VarFunction = std::function<Var(const std::vector<Var>&)>;

// Compares backward with central differences, for every element of the inputs and of the module's parameters.
testing::AssertionResult gradients_match(const std::vector<Tensor>& inputs, const VarFunction& function,
                                         Module* module = nullptr);

// Replaces every parameter by normal values, so that no gain is 1 and no bias 0.
void randomize(Module& module, float deviation);

}  // namespace mantissa::test
