#pragma once

#include "autograd/token_share.h"
#include "core/function_ref.h"
#include "core/heads.h"

namespace mantissa {

// Attention over sequences that the context ranks share (Jacobs and others, DeepSpeed-Ulysses, 2023). An
// all-to-all trades this rank's positions of all heads for whole sequences of some heads, `attend` runs on
// those, and a second all-to-all trades back.
Var attend_across(const TokenShare& share, const Var& qkv, const Heads& heads,
                  FunctionRef<Var(const Var& qkv, const Heads& heads)> attend);

}  // namespace mantissa
