#include <algorithm>
#include <cmath>
#include <numeric>

#include "quant/compensation.h"
#include "quant/pruning.h"
#include "tests/support/expectations.h"
#include "tests/support/reference_formats.h"

namespace mantissa::test {
namespace {

// The matrix has more rows than one parallel task, and more columns than one Cholesky panel.
constexpr int64_t kRows = 70, kColumns = 150;
constexpr double kDamping = 0.01, kStep = 0.5;

// Returns inputs whose neighbouring channels are correlated and differ in magnitude.
Tensor inputs(int64_t tokens, int64_t columns) {
  std::vector<float> x = random_tensor({tokens, columns}, 1).to_floats();
  for (size_t i = 1; i < x.size(); ++i)
    x[i] = 0.8F * x[i - 1] + x[i] * static_cast<float>(1 + i % columns % 3);
  return tensor_of({tokens, columns}, x);
}

InputStatistics statistics_of(const Tensor& x) {
  InputSums sums(x.columns(), device(), true);
  sums.add(x.slice(0, 3));
  sums.add(x.slice(3, x.rows() - 3));
  return sums.finish();
}

Matrix gram_of(const Tensor& x) {
  Matrix gram = dot_rows(Matrix::of(x).transposed(), Matrix::of(x).transposed());
  for (double& value : gram.values) value /= static_cast<double>(x.rows());
  return gram;
}

// Inverts by Gauss-Jordan elimination in place. A positive definite matrix needs no pivoting.
Matrix damped_inverse(Matrix m) {
  const int64_t n = m.rows;
  double trace = 0;
  for (int64_t i = 0; i < n; ++i) trace += m.at(i, i);
  for (int64_t i = 0; i < n; ++i) m.values[i * n + i] += kDamping * trace / static_cast<double>(n);
  for (int64_t pivot = 0; pivot < n; ++pivot) {
    const double divisor = std::exchange(m.values[pivot * n + pivot], 1);
    for (int64_t j = 0; j < n; ++j) m.values[pivot * n + j] /= divisor;
    for (int64_t i = 0; i < n; ++i) {
      if (i == pivot) continue;
      const double factor = std::exchange(m.values[i * n + pivot], 0);
      for (int64_t j = 0; j < n; ++j) m.values[i * n + j] -= factor * m.at(pivot, j);
    }
  }
  return m;
}

// Optimal Brain Surgeon, from which GPTQ and SparseGPT both derive: fix one column, move the others along the
// inverse's row, and drop that column from the inverse. `decide` returns a weight's new value. It gets the
// weights, the row, the column, and each column's diagonal entry at the time when that column is fixed.
Matrix surgeon(Matrix w, Matrix inverse, const std::vector<int32_t>& order,
               const std::function<double(const Matrix&, int64_t, int64_t, const Doubles&)>& decide) {
  const int64_t n = w.columns;
  std::vector<Doubles> rows(n);
  Doubles diagonal(n);
  for (const int64_t j : order) {
    rows[j].assign(&inverse.values[j * n], &inverse.values[j * n] + n);
    diagonal[j] = rows[j][j];
    for (int64_t i = 0; i < n * n; ++i) inverse.values[i] -= rows[j][i / n] * rows[j][i % n] / diagonal[j];
  }
  for (const int64_t j : order) {
    for (int64_t row = 0; row < w.rows; ++row) {
      const double error = (w.at(row, j) - decide(w, row, j, diagonal)) / diagonal[j];
      for (int64_t k = 0; k < n; ++k) w.values[row * n + k] -= error * rows[j][k];
    }
  }
  return w;
}

// Counts rows rather than values, because one tie that rounds the other way changes the rest of its row.
int64_t rows_that_differ(const Tensor& found, const Matrix& expected) {
  const Doubles values = doubles(found);
  int64_t count = 0;
  for (int64_t first = 0; first < std::ssize(values); first += kColumns)
    count += close({&values[first], &values[first] + kColumns},
                   {&expected.values[first], &expected.values[first] + kColumns}, 1e-3)
                 ? 0
                 : 1;
  return count;
}

TEST(InputStatistics, AreThoseOfAllTokens) {
  const Tensor x = inputs(9, 400);
  const InputStatistics found = statistics_of(x);
  EXPECT_TRUE(close(found.gram, gram_of(x).values, 1e-5));
  const Matrix by_channel = Matrix::of(x).transposed();
  const Doubles last(by_channel.values.end() - 9, by_channel.values.end());
  EXPECT_NEAR(found.amax.back(), largest_magnitude(last), 1e-5);
  EXPECT_NEAR(found.mean_magnitude.back(),
              std::accumulate(last.begin(), last.end(), 0.0,
                              [](double sum, double v) { return sum + std::abs(v) / 9; }),
              1e-5);
}

TEST(Compensation, RoundsAsGptqDoes) {
  const Tensor x = inputs(200, kColumns), w = random_tensor({kRows, kColumns}, 2);
  const InputStatistics statistics = statistics_of(x);
  const std::vector<int32_t> order = statistics.channels_by_energy();
  const Tensor found =
      Compensation::prepare(statistics, order, kDamping).value().sweep(w, [](const Compensation::Turn& turn) {
        for (float& value : turn.values) value = static_cast<float>(kStep * std::round(value / kStep));
      });
  const auto nearest = [](const Matrix& m, int64_t row, int64_t column, const Doubles& /*diagonal*/) {
    return kStep * std::round(m.at(row, column) / kStep);
  };
  EXPECT_LE(rows_that_differ(found, surgeon(Matrix::of(w), damped_inverse(gram_of(x)), order, nearest)), 2);
}

// Shrinking stands in for rounding here, since one tie would change every later row.
TEST(Compensation, OnBothAxesEachColumnIsASurgeonsProblemToo) {
  constexpr int64_t kOutputs = 140;
  const Tensor x = inputs(200, kColumns), g = inputs(300, kOutputs),
               w = random_tensor({kOutputs, kColumns}, 2);
  const InputStatistics of_x = statistics_of(x), of_g = statistics_of(g);
  const auto prepared = [](const InputStatistics& s) {
    return Compensation::prepare(s, s.channels_by_energy(), kDamping).value();
  };
  Doubles found(w.elements());
  prepared(of_x).sweep_both_axes(w, prepared(of_g),
                                 [&](int64_t row, int64_t column, float /*original*/, float value) {
                                   return static_cast<float>(found[row * kColumns + column] = 0.9 * value);
                                 });

  const Matrix inverse_of_g = damped_inverse(gram_of(g));
  Matrix column = Matrix::of(Tensor::zeros({1, kOutputs}));
  const auto shrunk = [](const Matrix& m, int64_t row, int64_t at, const Doubles& /*diagonal*/) {
    return 0.9 * m.at(row, at);
  };
  const auto by_inner_surgeon = [&](const Matrix& m, int64_t row, int64_t at, const Doubles& /*diagonal*/) {
    if (row > 0) return column.values[row];
    for (int64_t output = 0; output < kOutputs; ++output) column.values[output] = m.at(output, at);
    column = surgeon(column, inverse_of_g, of_g.channels_by_energy(), shrunk);
    return column.values[0];
  };
  EXPECT_TRUE(close(
      found,
      surgeon(Matrix::of(w), damped_inverse(gram_of(x)), of_x.channels_by_energy(), by_inner_surgeon).values,
      1e-3));
}

TEST(Compensation, PrunesAsSparseGptDoes) {
  const Tensor x = inputs(200, kColumns), w = random_tensor({kRows, kColumns}, 2);
  std::vector<int32_t> order(kColumns);
  std::iota(order.begin(), order.end(), 0);
  const Tensor found =
      prune_and_compensate(w, Compensation::prepare(statistics_of(x), order, kDamping).value());
  std::vector<Doubles> scores(kRows, Doubles(4));
  const auto pruned = [&](const Matrix& m, int64_t row, int64_t column, const Doubles& diagonal) {
    if (column >= kColumns / 4 * 4) return m.at(row, column);
    for (int64_t i = 0; column % 4 == 0 && i < 4; ++i)
      scores[row][i] = std::pow(m.at(row, column + i), 2) / diagonal[column + i];
    return std::ranges::count_if(scores[row], [&](double score) { return score < scores[row][column % 4]; }) <
                   2
               ? 0
               : m.at(row, column);
  };
  EXPECT_LE(rows_that_differ(found, surgeon(Matrix::of(w), damped_inverse(gram_of(x)), order, pruned)), 2);
  EXPECT_TRUE(is_pruned(found));
  EXPECT_FALSE(is_pruned(w));
}

TEST(Compensation, EightTokensWithADeadAndTwoEqualColumnsRaiseTheDamping) {
  const Tensor x = inputs(8, 12);
  for (int64_t token = 0; token < 8; ++token) {
    set(x, token * 12, 0);
    set(x, token * 12 + 1, doubles(x)[token * 12 + 2]);
  }
  const InputStatistics statistics = statistics_of(x);
  const Compensation ready = Compensation::prepare(statistics, statistics.channels_by_energy(), 0).value();
  EXPECT_GT(ready.damping(), 0);
  const Tensor stored = ready.sweep(random_tensor({3, 12}, 2), [](const Compensation::Turn& turn) {
    for (float& value : turn.values) value = std::round(value);
  });
  for (const double value : doubles(stored)) EXPECT_TRUE(std::isfinite(value));
}

TEST(Pruning, KeepsTheTwoHighestScores) {
  const Tensor w = tensor_of({1, 6}, {1, -4, 3, 2, 5, 6});
  EXPECT_EQ(doubles(prune_by_score(w, {1, 1, 1, 1, 1, 1})), (Doubles{0, -4, 3, 0, 5, 6}));
  EXPECT_EQ(doubles(prune_by_score(w, {9, 0.1F, 1, 1, 1, 1})), (Doubles{1, 0, 3, 0, 5, 6}));
}

}  // namespace
}  // namespace mantissa::test
