#pragma once

#include <algorithm>
#include <cmath>

#include "autograd/ops.h"
#include "kernels/elementwise.h"
#include "kernels/gemm.h"
#include "kernels/optimizer.h"
#include "kernels/reduce.h"
#include "optim/update_rule.h"

namespace mantissa {

// Muon (Jordan and others, 2024): Nesterov momentum, made nearly orthogonal by Newton-Schulz iterations. As
// in Moonlight (Liu and others, 2025), the result is scaled to the size of AdamW's updates. The parts of a
// fused layer, such as queries, keys and values, count as separate matrices.
class MuonRule final : public MatrixRule {
 public:
  MuonRule(const OptimizerOptions& options, Device /*device*/)
      : beta_(static_cast<float>(options.muon_momentum)) {}

  // The operations that orthogonalising one matrix takes.
  static double flops_for(double rows, double columns) {
    const double side = std::min(rows, columns);
    return kIterations * 2 * side * (2 * rows * columns + side * side);
  }

  std::vector<State> state() const override { return {{"momentum", FlatArray::Form::moment}}; }

  void update(const ParameterSlice& slice, const Tensor& step_state) override {
    kernels::nesterov(slice.gradients, slice.state[0], beta_, slice.proposal, step_state);
  }

  // The state does not show the direction, but each of its weights moves by about the same amount.
  Tensor last_direction(const std::vector<Tensor>& state) const override {
    return (ne(state[0], 0) * kUpdateRms).value();
  }

  Tensor direction(const Parameter& parameter, const Tensor& proposal, DType compute) const override {
    Tensor out = Tensor::empty(proposal.shape(), DType::fp32, proposal.device());
    for (int64_t first = 0; const int64_t rows : sections_of(parameter)) {
      orthogonalize(proposal.slice(first, rows), compute == DType::fp32 ? compute : DType::bf16,
                    out.slice(first, rows));
      first += rows;
    }
    return out;
  }

  double flops(const Parameter& parameter) const override {
    double total = 0;
    for (const int64_t rows : sections_of(parameter))
      total += flops_for(static_cast<double>(rows), static_cast<double>(parameter.shape()[1]));
    return total;
  }

 private:
  static constexpr int kIterations = 5;
  static constexpr float kUpdateRms = 0.2F;

  static std::vector<int64_t> sections_of(const Parameter& parameter) {
    const std::optional<Split>& split = parameter.split();
    return split && split->along == Split::Along::outputs ? split->sections
                                                          : std::vector{parameter.shape()[0]};
  }

  // Each iteration multiplies X by a polynomial of its Gram matrix, which is taken along the shorter side.
  static void orthogonalize(const Tensor& matrix, DType dtype, const Tensor& out) {
    const bool is_tall = matrix.rows() > matrix.columns();
    const int64_t side = std::min(matrix.rows(), matrix.columns());
    const auto multiply = [](const Tensor& a, const Tensor& b, const Tensor& product,
                             const kernels::GemmOptions& options = {}) {
      kernels::gemm(QuantizedTensor::plain(a), QuantizedTensor::plain(b), product, options);
    };
    const auto room = [&](const Shape& shape) { return Tensor::empty(shape, dtype, matrix.device()); };
    Tensor x = room(matrix.shape());
    kernels::binary(kernels::Binary::divide, matrix, (sqrt(kernels::sum_of_squares(matrix)) + 1e-7F).value(),
                    x);
    const Tensor gram = room({side, side}), squared = room({side, side});
    for (int iteration = 1; iteration <= kIterations; ++iteration) {
      multiply(x, x, gram, {.transpose_a = is_tall, .transpose_b = !is_tall});
      multiply(gram, gram, squared);
      const bool is_last = iteration == kIterations;
      const float scale =
          is_last ? kUpdateRms * std::sqrt(static_cast<float>(std::max(matrix.rows(), matrix.columns()))) : 1;
      const Tensor factor =
          kernels::matrix_polynomial(gram, squared, {3.4445F * scale, -4.7750F * scale, 2.0315F * scale});
      const Tensor next = is_last ? out : room(matrix.shape());
      is_tall ? multiply(x, factor, next) : multiply(factor, x, next);
      x = next;
    }
  }

  float beta_;
};

}  // namespace mantissa
