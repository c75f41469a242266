#include "kernels/elementwise.h"

#include <cmath>
#include <map>
#include <numbers>
#include <numeric>

#include "kernels/layout.h"
#include "kernels/random.h"
#include "kernels/reduce.h"
#include "tests/support/expectations.h"
#include "tests/support/instruction_sets.h"

namespace mantissa::test {
namespace {

using kernels::Binary;
using kernels::Unary;

MANTISSA_KERNEL_SUITE(Elementwise);

double silu(double x) { return x / (1 + std::exp(-x)); }

double slope(double (*function)(double), double x) {
  const double step = 1e-6 * std::abs(x);
  return (function(x + step) - function(x - step)) / (2 * step);
}

std::map<Unary, double (*)(double)> definitions() {
  return {{Unary::abs, [](double x) { return std::abs(x); }},
          {Unary::exp, [](double x) { return std::exp(x); }},
          {Unary::log, [](double x) { return std::log(x); }},
          {Unary::sqrt, [](double x) { return std::sqrt(x); }},
          {Unary::tanh, [](double x) { return std::tanh(x); }},
          {Unary::sigmoid, [](double x) { return 1 / (1 + std::exp(-x)); }},
          {Unary::relu, [](double x) { return x < 0 ? 0 : x; }},
          {Unary::silu, silu},
          {Unary::gelu_erf, [](double x) { return x * std::erfc(-x / std::numbers::sqrt2) / 2; }},
          {Unary::gelu_tanh, [](double x) {
             return x * (1 + std::tanh(std::sqrt(2 / std::numbers::pi) * (x + 0.044715 * x * x * x))) / 2;
           }}};
}

TEST_P(Elementwise, FunctionsAndTheirSlopesMatchTheirDefinitions) {
  for (const auto& [op, function] : definitions()) {
    for (const DType dtype : {DType::fp32, DType::bf16, DType::fp16}) {
      Tensor x = random_tensor({9001}, 1, dtype, 2);
      if (op == Unary::log || op == Unary::sqrt) x = kernels::unary(Unary::exp, x);
      const Tensor gradient = random_tensor({9001}, 2, dtype);
      Doubles values = doubles(x);
      Doubles slopes = doubles(gradient);
      for (size_t i = 0; i < values.size(); ++i) {
        slopes[i] *= slope(function, values[i]);
        values[i] = function(values[i]);
      }
      SCOPED_TRACE(testing::Message() << "op " << static_cast<int>(op) << " in " << name_of(dtype));
      EXPECT_TRUE(close(kernels::unary(op, x), values, tolerance_of(dtype)));
      EXPECT_TRUE(close(kernels::unary_backward(op, x, gradient), slopes, tolerance_of(dtype)));
    }
  }
}

TEST_P(Elementwise, FunctionsHoldAtTheEndsOfTheRange) {
  for (const auto& [op, function] : definitions()) {
    for (const float x : {0.0F, 1e-40F, -1e-20F, 88.0F, -100.0F, 1e4F, -1e4F, 1e30F, -1e30F, NAN}) {
      const auto expected = static_cast<float>(function(x));
      const float actual = kernels::unary(op, scalar(x)).item();
      EXPECT_TRUE(actual == expected || (std::isnan(actual) && std::isnan(expected)) ||
                  std::abs(actual - expected) <= 2e-6 * std::abs(expected) + 1e-18)
          << "op " << static_cast<int>(op) << " of " << x << " is " << actual << ", not " << expected;
    }
  }
}

TEST_P(Elementwise, ArithmeticMixesDtypesAndTakesScalars) {
  const Tensor a = random_tensor({37}, 1, DType::bf16);
  const Tensor b = random_tensor({37}, 2);
  const Tensor out = blank({37});
  const auto check = [&](Binary op, const Tensor& x, const Tensor& y, auto plain) {
    kernels::binary(op, x, y, out);
    for (int64_t i = 0; i < 37; ++i)
      EXPECT_EQ(out.to_floats()[i], plain(x.to_floats()[i % x.elements()], y.to_floats()[i % y.elements()]));
  };
  check(Binary::add, a, b, std::plus());
  check(Binary::subtract, scalar(3), a, std::minus());
  check(Binary::multiply, b, scalar(0.3F), std::multiplies());
  check(Binary::divide, a, b, std::divides());
}

TEST_P(Elementwise, AGluGatesTheSecondHalfByTheFirst) {
  const Tensor x = random_tensor({3, 42}, 1);
  const Tensor gradient = random_tensor({3, 21}, 2);
  const Doubles given = doubles(x);
  const Doubles upstream = doubles(gradient);
  double (*const gelu)(double) = [](double v) {
    return v * (1 + std::tanh(std::sqrt(2 / std::numbers::pi) * (v + 0.044715 * v * v * v))) / 2;
  };
  for (const auto& [op, function] :
       {std::pair{kernels::Unary::silu, &silu}, {kernels::Unary::gelu_tanh, gelu}}) {
    Doubles values(63);
    Doubles slopes(126);
    for (int i = 0; i < 63; ++i) {
      const int gate = i / 21 * 42 + i % 21;
      values[i] = function(given[gate]) * given[gate + 21];
      slopes[gate] = slope(function, given[gate]) * given[gate + 21] * upstream[i];
      slopes[gate + 21] = function(given[gate]) * upstream[i];
    }
    EXPECT_TRUE(close(kernels::glu(op, x), values, 1e-6));
    EXPECT_TRUE(close(kernels::glu_backward(op, x, gradient), slopes, 1e-6));
  }
}

TEST_P(Elementwise, SumsRunAlongAnyAxis) {
  for (const Shape& shape : {Shape{3, 300, 19}, Shape{2, 20000, 1}, Shape{1, 2, 2100}, Shape{2, 0, 3}}) {
    const Tensor x = random_tensor(shape, 1, DType::bf16);
    Doubles expected(shape[0] * shape[2]);
    for (int64_t i = 0; const double value : doubles(x)) {
      expected[i / (shape[1] * shape[2]) * shape[2] + i % shape[2]] += value;
      ++i;
    }
    EXPECT_TRUE(close(kernels::sum(x, 1), expected, 1e-6)) << to_string(shape);
  }
}

TEST_P(Elementwise, WholeTensorReductionsSeeEveryElement) {
  const Tensor x = random_tensor({20001}, 1);
  set(x, 20000, -9);
  const Doubles values = doubles(x);
  EXPECT_TRUE(close(kernels::sum_of_squares(x),
                    {std::inner_product(values.begin(), values.end(), values.begin(), 0.0)}, 1e-6));
  EXPECT_EQ(kernels::amax(x).item(), 9);
  EXPECT_LT(kernels::amax(x.slice(0, 20000)).item(), 9);
  set(x, 10000, NAN);
  EXPECT_TRUE(std::isnan(kernels::amax(x).item()));
}

TEST_P(Elementwise, TransposeAndExpandMoveElements) {
  const Tensor x = tensor_of({2, 1, 3}, {0, 1, 2, 3, 4, 5});
  EXPECT_EQ(doubles(kernels::transpose(x, 0, 2)), (Doubles{0, 3, 1, 4, 2, 5}));
  EXPECT_EQ(doubles(kernels::expand(x, {1, 2, 2, 3})), (Doubles{0, 1, 2, 0, 1, 2, 3, 4, 5, 3, 4, 5}));
}

TEST_P(Elementwise, NormalDrawsAreBoxMullerOfPhiloxAtTheirGlobalIndex) {
  const RandomStream stream = RandomStream::named(3, "weight");
  const int64_t first = (int64_t{1} << 33) - 5001;
  const Tensor drawn = blank({10001});
  kernels::fill_normal(drawn, 0.5F, {stream, first});
  Doubles expected;
  for (int64_t i = first; i < first + drawn.elements(); ++i) {
    const PhiloxWords words = stream.block(i / 2);
    const double angle = 2 * std::numbers::pi * ((words.b >> 9) + 0.5) / 0x1p23;
    expected.push_back(0.5 * std::sqrt(-2 * std::log(((words.a >> 9) + 0.5) / 0x1p23)) *
                       (i % 2 == 0 ? std::cos(angle) : std::sin(angle)));
  }
  EXPECT_TRUE(close(drawn, expected, 2e-6));
  EXPECT_NEAR(std::sqrt(kernels::sum_of_squares(drawn).item() / 10001), 0.5, 0.015);
}

TEST_P(Elementwise, DropoutFollowsEachElementsOwnDraw) {
  const RandomStream stream = RandomStream::named(3, "mask");
  const Tensor x = random_tensor({9003}, 1);
  Doubles expected = doubles(x);
  for (size_t i = 0; i < expected.size(); ++i) expected[i] *= stream.noise(11 + i) < 16384 ? 0 : 4.0 / 3;
  EXPECT_TRUE(close(kernels::dropout(x, 0.25F, {stream, 11}), expected, 1e-6));
}

}  // namespace
}  // namespace mantissa::test
