#pragma once

#include <optional>
#include <span>

#include "core/function_ref.h"
#include "quant/cholesky.h"
#include "quant/input_statistics.h"

namespace mantissa {

// The sweep of GPTQ and SparseGPT. It fixes the input channels one by one, and adjusts the remaining channels
// to cancel the error so far, as far as the inputs' correlations allow.
//
// The papers factor the inverse of the Gram matrix H. This code factors H = R·Rᵀ instead, which gives the
// same result with no inverse: the best value for column j is w[j] + Σ (w[i] − q[i]) × R[i][j] / R[j][j] over
// i < j, where w are the original weights and q the stored ones.
class Compensation {
 public:
  // Up to `kRows` rows of the column that the sweep is about to fix.
  class Turn {
   public:
    static constexpr int64_t kRows = 64;

    int64_t channel = 0, first_row = 0;
    std::span<float> values;  // the compensated weights, which `decide` replaces with the values to store
    std::span<const float> original;

    // For one of these rows, the cost in error of zeroing this channel and each of the next three. This
    // channel's position in the order must be a multiple of four.
    std::array<float, 4> costs_of_zero(int64_t row) const;

   private:
    friend class Compensation;

    const UpperFactor::Panel* panel_ = nullptr;
    int64_t column_ = 0;                                 // counted within the panel
    const float *weights_ = nullptr, *pulls_ = nullptr;  // [panel's width, kRows]
  };

  // Factors the Gram matrix with its channels in `order`, and raises `damping` tenfold after each failure.
  // Returns nothing if no damping succeeds.
  static std::optional<Compensation> prepare(const InputStatistics& inputs, std::vector<int32_t> order,
                                             double damping);

  double damping() const { return damping_; }
  // Runs the sweep, and returns the stored weights. Several threads call `decide` at once, on different rows.
  Tensor sweep(const Tensor& weights, FunctionRef<void(const Turn&)> decide) const;

  // YAQA's sweep, which also lets later rows cancel the error of earlier ones, as far as the correlations in
  // `outputs` allow. `decide` gets a weight's row, its channel, its original and its compensated value, and
  // returns the value to store.
  using Decision = FunctionRef<float(int64_t, int64_t, float, float)>;
  void sweep_both_axes(const Tensor& weights, const Compensation& outputs, Decision decide) const;

 private:
  // `fix` gets a panel's weights and the pulls from earlier panels, both [the panel's width, rows] on the
  // CPU, and replaces the weights with the values to store. Returns those values as [channels in order,
  // rows].
  using PanelStep = FunctionRef<void(const UpperFactor::Panel&, const Tensor&, const Tensor&)>;
  Tensor sweep_panels(const Tensor& weights, PanelStep fix) const;
  void sweep_rows(const UpperFactor::Panel& panel, const Tensor& weights, const Tensor& pulls,
                  int64_t first_row, FunctionRef<void(const Turn&)> decide) const;

  UpperFactor factor_;
  std::vector<int32_t> order_;
  double damping_ = 0;
};

}  // namespace mantissa
