#include <cmath>

#include "kernels/layout.h"
#include "kernels/quantize.h"
#include "tests/support/instruction_sets.h"
#include "tests/support/reference_formats.h"

namespace mantissa::test {
namespace {

using kernels::dequantize;
using kernels::quantize;

MANTISSA_KERNEL_SUITE(FittedScales);

QuantSpec nvfp4_with(const std::string& rule) {
  QuantSpec spec = format_named("nvfp4");
  spec.scale_rule = scale_rule_named(rule);
  return spec;
}

double mean_squared_error(const Doubles& found, const Doubles& exact) {
  double sum = 0;
  for (size_t i = 0; i < exact.size(); ++i) sum += (found[i] - exact[i]) * (found[i] - exact[i]);
  return sum / static_cast<double>(exact.size());
}

TEST_P(FittedScales, MatchTheReferenceInBothOrientations) {
  for (const std::string rule : {"four-over-six", "search"}) {
    for (const Shape& shape : {Shape{1, 1}, Shape{7, 33}, Shape{37, 300}, Shape{64, 128}, Shape{2, 5000}}) {
      const Tensor x = random_tensor(shape, 3);
      const Matrix expected = reference_cast(Matrix::of(x), "nvfp4", {rule});
      const kernels::QuantizeRequest down{nvfp4_with(rule).transposed()};
      const auto [matrix, transposed] =
          kernels::quantize_both({kernels::transpose(x, 0, 1)}, nullptr, &down).columnwise;
      EXPECT_TRUE(close(dequantize(quantize(x, nvfp4_with(rule))), expected.values, 1e-6))
          << rule << to_string(shape);
      EXPECT_TRUE(close(dequantize(matrix), (transposed ? expected : expected.transposed()).values, 1e-6))
          << rule << to_string(shape);
    }
  }
}

// The figures are those of Quartet II's own quantisers.
TEST_P(FittedScales, HaveThePublishedErrorsOnNormalValues) {
  const Tensor x = random_tensor({512, 512}, 1);
  for (const auto& [rule, error] :
       {std::pair("floor", 9.03e-3), {"four-over-six", 7.55e-3}, {"ms-eden", 9.30e-3}})
    EXPECT_NEAR(mean_squared_error(doubles(dequantize(quantize(x, nvfp4_with(rule)))), doubles(x)), error,
                0.02 * error)
        << rule;
}

TEST_P(FittedScales, EdenDrawsTheSameBitsOnEveryBackend) {
  const Tensor x = random_tensor({45, 200}, 2, DType::bf16);
  const kernels::QuantizeOptions options{.noise = {RandomStream::named(1, "eden"), 333}};
  for (const QuantSpec& spec : {nvfp4_with("ms-eden"), nvfp4_with("ms-eden").transposed()}) {
    const Tensor found = dequantize(quantize(x, spec, options));
    EXPECT_TRUE(same_bits(found, dequantize(quantize(x.to(Device::cpu), spec, options))));
    EXPECT_FALSE(same_bits(found, dequantize(quantize(x, spec))));
    const kernels::QuantizeRequest request{spec, options};
    const auto [matrix, transposed] = kernels::quantize_both({x}, nullptr, &request).columnwise;
    EXPECT_TRUE(
        same_bits(transposed ? kernels::transpose(dequantize(matrix), 0, 1) : dequantize(matrix), found));
  }
}

// Without MS-EDEN's correction, the error of the mean stops falling at about 1/165 of one draw's.
TEST_P(FittedScales, EdenIsUnbiasedAfterRandomRotations) {
  if (on_cuda()) GTEST_SKIP() << "the emulator is too slow, and its bits are the CPU's";
  constexpr int kDraws = 2048;
  const Tensor x = random_tensor({4, 128}, 5);
  Doubles mean(x.elements());
  for (int draw = 0; draw < kDraws; ++draw) {
    const auto rotation = kernels::Hadamard::drawn(128, {RandomStream::named(1, "signs", draw)});
    const QuantizedTensor codes = quantize(kernels::hadamard(x, 1, rotation), nvfp4_with("ms-eden"),
                                           {.noise = {RandomStream::named(1, "scales", draw)}});
    for (size_t i = 0;
         const double value : doubles(kernels::inverse_hadamard(dequantize(codes), 1, rotation)))
      mean[i++] += value / kDraws;
  }
  EXPECT_LT(mean_squared_error(mean, doubles(x)), 1.5 * 9.3e-3 / kDraws);
}

TEST_P(FittedScales, KeepZerosAndReportNonFiniteValues) {
  for (const std::string rule : {"four-over-six", "search", "ms-eden"}) {
    const Tensor x = zeros({2, 40}), flag = zeros({1}, DType::int32);
    EXPECT_EQ(doubles(dequantize(quantize(x, nvfp4_with(rule), {.non_finite = flag}))), Doubles(80)) << rule;
    EXPECT_EQ(doubles(flag)[0], 0);
    set(x, 41, INFINITY);
    quantize(x, nvfp4_with(rule), {.non_finite = flag});
    EXPECT_EQ(doubles(flag)[0], 1) << rule;
  }
  QuantSpec microscaled = format_named("mxfp4");
  microscaled.scale_rule = ScaleRule::search;
  EXPECT_TRUE(fails_with({"search", "NVFP4"}, [&] { quantize(zeros({1, 32}), microscaled); }));
}

TEST_P(FittedScales, AFusedRotationGivesTheBitsOfASeparateOne) {
  if (!kernels::fuses_rotation(format_named("mxfp4"), device())) GTEST_SKIP() << "this backend rotates first";
  const Tensor x = random_tensor({300, 333}, 1, DType::bf16);
  for (const QuantSpec& spec : {format_named("mxfp4"), format_named("fp8"), nvfp4_with("ms-eden")}) {
    for (const int size : {2, 16, 32, 128}) {
      for (const int axis : {0, 1}) {
        const auto rotation = kernels::Hadamard::drawn(size, {RandomStream::named(1, "signs")});
        const QuantSpec along = axis == 0 ? spec.transposed() : spec;
        EXPECT_TRUE(same_bits(dequantize(quantize(x, along, {.rotation = rotation, .rotation_axis = axis})),
                              dequantize(quantize(kernels::hadamard(x, axis, rotation), along))))
            << describe(along) << ", by " << size;
      }
    }
  }
}

}  // namespace
}  // namespace mantissa::test
