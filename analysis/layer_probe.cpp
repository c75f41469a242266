#include "analysis/layer_probe.h"

#include <algorithm>
#include <cmath>

#include "kernels/backend.h"
#include "kernels/elementwise.h"
#include "kernels/reduce.h"

namespace mantissa::analysis {
namespace {

using kernels::Binary;

constexpr int64_t kLongestStretch = 64;

Tensor combined(Binary op, const Tensor& a, const Tensor& b) {
  Tensor out = kernels::empty_like(a, DType::fp32);
  kernels::binary(op, a, b, out);
  return out;
}

Tensor scaled(const Tensor& x, float factor) {
  return factor == 1 ? x : combined(Binary::multiply, x, Tensor::scalar(factor, x.device()));
}

double squares_of(const Tensor& x) { return kernels::sum_of_squares(x).item(); }

// Runs a linear layer's three GEMMs under `recipe` on the given input and output gradient, and returns their
// results in FP32.
std::array<Tensor, 3> products_of(Parameter& weight, const Recipe& recipe, const Precision& precision,
                                  const Tensor& input, const Tensor& gradient) {
  // Imitate a dynamic loss scale that has settled, by scaling the gradient's amax to about 2^12.
  const float scale =
      precision.loss_scaling
          ? std::exp2(12 - std::max(std::ceil(std::log2(kernels::amax(gradient).item())), -100.0F))
          : 1;
  const std::array out{kernels::empty_like(gradient), kernels::empty_like(input),
                       Tensor::zeros(weight.shape(), DType::fp32, input.device())};
  QuantizedLinear layer(weight, recipe, precision.compute);
  const auto saved = layer.forward({kernels::converted(input, precision.compute)}, {}, out[0], true);
  layer.backward(kernels::converted(scaled(gradient, scale), precision.compute), saved, out[1], out[2]);
  return {out[0], scaled(out[1], 1 / scale), scaled(out[2], 1 / scale)};
}

// Groups the rows into stretches of neighbouring tokens. Their errors come from the same weights, and partly
// cancel in attention, so they are summed before they are squared. Grouping by whole samples would be exact,
// but would give too few groups.
Tensor in_stretches(const Tensor& rows, int64_t samples) {
  int64_t length = kLongestStretch;
  while (rows.rows() % length != 0 || (rows.rows() / samples) % length != 0) --length;
  return rows.reshape({rows.rows() / length, length * rows.columns()});
}

}  // namespace

Agreement agreement_of(const Tensor& rounded, const Tensor& exact, float scale) {
  const Tensor unscaled = scaled(rounded, 1 / scale);
  return {squares_of(exact), squares_of(unscaled), squares_of(combined(Binary::subtract, unscaled, exact))};
}

void add(Agreement& total, const Agreement& more) {
  total = {total.exact + more.exact, total.rounded + more.rounded, total.difference + more.difference};
}

Precision with_only(Precision precision, size_t gemm) {
  const auto keep_one = [&](Recipe& recipe) {
    Recipe exact;
    *exact.gemms()[gemm] = *recipe.gemms()[gemm];
    if (gemm > 0)
      exact.gemms()[gemm]->right.format.zero_point = ZeroPoint::none;  // only forward's codes have one
    recipe = exact;
  };
  keep_one(precision.recipe);
  for (RecipeOverride& change : precision.overrides) keep_one(change.recipe);
  return precision.in_fp32();
}

ExactLayer::ExactLayer(Parameter& weight, Tensor input, Tensor gradient)
    : weight_(weight),
      input_(std::move(input)),
      gradient_(std::move(gradient)),
      products_(products_of(weight, {}, Precision("fp32"), input_, gradient_)) {}

void ExactLayer::measure(const PrecisionPlan& plan, int64_t samples, double terms, LayerProbe& layer) const {
  const auto rounded = products_of(weight_, *plan.recipe_of(weight_), plan.precision(), input_, gradient_);
  for (size_t gemm = 0; gemm < products_.size(); ++gemm)
    add(layer.products[gemm], agreement_of(rounded[gemm], products_[gemm]));
  const Tensor first_order =
      combined(Binary::multiply, combined(Binary::subtract, rounded[0], products_[0]), gradient_);
  layer.loss_shift += squares_of(kernels::sum(in_stretches(first_order, samples), 1)) * terms / 2;
}

}  // namespace mantissa::analysis
