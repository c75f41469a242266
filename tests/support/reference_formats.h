#pragma once

// The formats again, from their specifications and without bit tricks: a list of every value, and a search in
// it.

#include <string_view>

#include "tests/support/expectations.h"

namespace mantissa::test {

class ReferenceElement {
 public:
  // "e4m3", "bf16", "int4", "mxint8", "nf4" and so on.
  static const ReferenceElement& named(const std::string& name);

  // Ascending. For a minifloat these are the magnitudes, and a value's index is its code.
  const Doubles& values() const { return values_; }
  double max() const { return values_.back(); }
  double round(double x) const;

 private:
  explicit ReferenceElement(const std::string& name);
  void list_minifloat(int exponent_bits, int mantissa_bits, double max);

  Doubles values_;
  bool sign_and_magnitude_ = true;
  double overflows_at_ = 0;  // the first value that the format lacks, if it has an infinity to give instead
  int parity_ = 0;           // of the first value's code
};

struct Matrix {
  int64_t rows = 0;
  int64_t columns = 0;
  Doubles values;

  static Matrix of(const Tensor& tensor) { return {tensor.rows(), tensor.columns(), doubles(tensor)}; }
  double at(int64_t row, int64_t column) const { return values[row * columns + column]; }
  Matrix transposed() const;
};

// a × bᵀ, so that both are summed along their rows.
Matrix dot_rows(const Matrix& a, const Matrix& b);

// Each whole group of `size` in a row, times diag(signs) × H / √size. `signs` has a + or - for each, or is
// repeated.
Matrix reference_rotation(const Matrix& x, int size, std::string_view signs);

struct ReferenceOptions {
  std::string rule = "floor";
  double amax = 0;                // for a scale per tensor, if it is not to be the tensor's own
  int64_t height = 1, width = 0;  // of an MX or NVFP4 block, if it is not the format's own
};

// Rounds to a named format, or "fp8-e5m2", in blocks along the rows.
Matrix reference_cast(const Matrix& x, const std::string& format, const ReferenceOptions& options = {});

// Integers from each group's lowest value to its highest, with zero on the grid.
Matrix reference_asymmetric(const Matrix& x, int bits, int64_t group);

double largest_magnitude(const Doubles& values);

}  // namespace mantissa::test
