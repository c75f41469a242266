#include "nn/mlp.h"

namespace mantissa {
namespace {

LinearLayer parameters_of(Linear& layer) { return {layer.weight, layer.bias ? &*layer.bias : nullptr}; }

}  // namespace

Var project(Linear& layer, const LinearInput& x) {
  return layer.adapter ? layer(x.var) : linear(x, parameters_of(layer));
}

Var mlp(Linear& in, const kernels::Activation& activation, Linear& out, const LinearInput& x) {
  if (in.adapter || out.adapter) return out(activate(project(in, x), activation));
  return linear(activated_linear(x, parameters_of(in), activation), parameters_of(out));
}

}  // namespace mantissa
