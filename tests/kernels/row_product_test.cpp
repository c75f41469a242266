#include "kernels/embedding.h"
#include "kernels/gemm.h"
#include "kernels/quantize.h"
#include "tests/support/instruction_sets.h"
#include "tests/support/reference_formats.h"

namespace mantissa::test {
namespace {

MANTISSA_KERNEL_SUITE(RowProducts);

// The last panel of outputs overlaps the one before it, and the depth takes two slabs and ends in part of a
// block.
constexpr int64_t kOutputs = 70, kDepth = 406, kRows = 19;

// Compares all rows at once with the reference, and then fewer rows at a time with those results.
void check(const QuantizedTensor& x, const Matrix& inputs, const QuantizedTensor& weight,
           const Matrix& weights) {
  const Tensor bias = random_tensor({kOutputs}, 3);
  const auto product = [&](int64_t first, int64_t rows) {
    Tensor out = blank({rows, kOutputs});
    kernels::gemm(x.slice(first, rows), weight, out,
                  {.transpose_b = true, .bias = bias, .batch_invariant = true});
    return out;
  };
  Doubles expected = dot_rows(inputs, weights).values;
  const Doubles biases = doubles(bias);
  for (size_t at = 0; at < expected.size(); ++at) expected[at] += biases[at % kOutputs];
  const Tensor all = product(0, kRows);
  EXPECT_TRUE(close(all, expected, 1e-5));
  for (const int64_t rows :
       on_cuda() ? std::vector<int64_t>{2, 16} : std::vector<int64_t>{1, 2, 3, 5, 7, 8, 11, 16}) {
    const Tensor some = product(kRows - rows, rows), same = all.slice(kRows - rows, rows);
    EXPECT_TRUE(on_cuda() ? close(some, doubles(same), 1e-5) : same_bits(some, same)) << rows << " rows";
  }
}

TEST_P(RowProducts, ARowHasTheSameBitsInAnyBatch) {
  const Tensor x = random_tensor({kRows, kDepth}, 1), w = random_tensor({kOutputs, kDepth}, 2);
  const auto check_weight = [&](const QuantSpec& spec, const Matrix& rounded) {
    SCOPED_TRACE(describe(spec));
    check(QuantizedTensor::plain(x), Matrix::of(x), kernels::quantize(w, spec), rounded);
  };
  for (const char* name :
       {"fp32", "bf16", "fp16", "fp8", "mxfp8-e4m3", "mxfp6-e2m3", "mxfp4", "nvfp4", "int8", "int4", "nf4"})
    check_weight(format_named(name), reference_cast(Matrix::of(w), name));
  QuantSpec asymmetric = format_named("int4").with_group_size(32), tiled = format_named("nvfp4");
  asymmetric.zero_point = ZeroPoint::whole;
  check_weight(asymmetric, reference_asymmetric(Matrix::of(w), 4, 32));
  tiled.block = {16, 16};
  check_weight(tiled, reference_cast(Matrix::of(w), "nvfp4", {.height = 16, .width = 16}));
}

// Other tests check the codes, so here their values are the reference.
TEST_P(RowProducts, IntegerInputsMeetIntegerWeights) {
  const Tensor x = random_tensor({kRows, kDepth}, 1), w = random_tensor({kOutputs, kDepth}, 2);
  for (const auto& [format, group, input_group] :
       {std::tuple("int4", 32, 32), {"int4", 128, 0}, {"int8", 0, 64}, {"int3", 64, 32}, {"int4", 48, 32}}) {
    SCOPED_TRACE(std::string(format) + " by " + std::to_string(group));
    const QuantizedTensor inputs = kernels::quantize(x, format_named("int8").with_group_size(input_group)),
                          weight = kernels::quantize(w, format_named(format).with_group_size(group));
    check(inputs, Matrix::of(kernels::dequantize(inputs)), weight, Matrix::of(kernels::dequantize(weight)));
  }
}

TEST_P(RowProducts, APackedEmbeddingGivesItsRoundedRows) {
  const Tensor table = random_tensor({9, 40}, 1);
  for (const char* format : {"int4", "mxfp6-e2m3", "nvfp4"}) {
    const Doubles rounded = reference_cast(Matrix::of(table), format).values;
    Doubles expected;
    for (const int64_t id : {8, 0, 8, 3})
      expected.insert(expected.end(), rounded.begin() + 40 * id, rounded.begin() + 40 * (id + 1));
    EXPECT_TRUE(
        close(kernels::embed(kernels::quantize(table, format_named(format)), ids_of({2, 2}, {8, 0, 8, 3})),
              expected, 1e-6))
        << format;
  }
  EXPECT_TRUE(fails_with({"id 9", "vocabulary"}, [&] {
    doubles(kernels::embed(kernels::quantize(table, format_named("int4")), ids_of({1}, {9})));
  }));
}

}  // namespace
}  // namespace mantissa::test
