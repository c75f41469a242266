#pragma once

#include <optional>
#include <span>

#include "core/function_ref.h"
#include "quant/cholesky.h"
#include "quant/input_statistics.h"

namespace mantissa {

// GPTQ's and SparseGPT's sweep: channels are fixed one by one, and those that are still free make up for the
// error so far, as well as the inputs' correlations allow.
//
// The papers factor the inverse of the Gram matrix H. With H = R·Rᵀ instead, the best value for column j is
// w[j] + Σ (w[i] − q[i]) × R[i][j] / R[j][j] over i < j, in the original weights w: the same, with no
// inverse.
class Compensation {
 public:
  // Some rows of the column whose turn it is.
  class Turn {
   public:
    static constexpr int64_t kRows = 64;

    int64_t channel = 0, first_row = 0;
    std::span<float> values;  // the best ones, to be replaced by those that are stored
    std::span<const float> original;

    // For one of these rows and the next four channels, what it would add to the error to zero each. They
    // must start at a multiple of four in the order.
    std::array<float, 4> costs_of_zero(int64_t row) const;

   private:
    friend class Compensation;

    const UpperFactor::Panel* panel_ = nullptr;
    int64_t column_ = 0;                                 // in the panel
    const float *weights_ = nullptr, *pulls_ = nullptr;  // [panel's width, kRows]
  };

  // If it must, this raises `damping` tenfold until the factorisation holds. Empty if none does.
  static std::optional<Compensation> prepare(const InputStatistics& inputs, std::vector<int32_t> order,
                                             double damping);

  double damping() const { return damping_; }
  // Several threads call `decide`, on different rows. Returns the stored values.
  Tensor sweep(const Tensor& weights, FunctionRef<void(const Turn&)> decide) const;

 private:
  void sweep_rows(const UpperFactor::Panel& panel, const Tensor& weights, const Tensor& pulls,
                  int64_t first_row, FunctionRef<void(const Turn&)> decide) const;

  UpperFactor factor_;
  std::vector<int32_t> order_;
  double damping_ = 0;
};

}  // namespace mantissa
