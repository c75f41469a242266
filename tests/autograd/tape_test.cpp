#include "autograd/tape.h"

#include "autograd/ops.h"
#include "nn/layers.h"
#include "tests/support/expectations.h"

namespace mantissa::test {
namespace {

TEST(Tape, RecordsOnlyInItsScopeAndNotUnderNoGrad) {
  const Var x = Var::leaf(scalar(3));
  EXPECT_FALSE((x * x).needs_gradient());
  Tape tape;
  const Var constant = [&] {
    const NoGrad off;
    return x * x;
  }();
  EXPECT_TRUE(fails_with({"NoGrad"}, [&] { tape.backward(constant); }));
  const Var y = x * x + x * constant;
  tape.backward(y);
  EXPECT_EQ(x.gradient().item(), 2 * 3 + 9);
  EXPECT_TRUE(fails_with({"only once"}, [&] { tape.backward(y); }));
}

TEST(Tape, AGradientThatTwoInputsShareIsNotOverwritten) {
  Tape tape;
  const Var a = Var::leaf(scalar(1));
  const Var b = Var::leaf(scalar(1));
  const Var earlier = a * 5;
  tape.backward((a + b) + earlier);
  EXPECT_EQ(a.gradient().item(), 6);
  EXPECT_EQ(b.gradient().item(), 1);
}

TEST(Tape, BackwardFreesWhatWasSaved) {
  const Var x = Var::leaf(zeros({1 << 16}));
  const int64_t before = memory_use(device()).bytes;
  Tape tape;
  const Var total = sum(exp(tanh(exp(x))));
  EXPECT_GE(memory_use(device()).bytes - before, 2 * x.value().bytes());
  tape.backward(total);
  EXPECT_LT(memory_use(device()).bytes - before, 2 * x.value().bytes());
}

TEST(Tape, NamesAnOpWhoseGradientHasTheWrongShape) {
  Tape tape;
  const Var x = Var::leaf(zeros({2}));
  const Var y = record("mine", scalar(0), {x}, [](const Tensor& gradient) { return std::vector{gradient}; });
  EXPECT_TRUE(fails_with({"mine", "[2]"}, [&] { tape.backward(y); }));
}

TEST(Autocast, RoundsOperandsSumsInFp32AndNests) {
  const Var ones = tensor_of({1, 300}, std::vector<float>(300, 1.001F));
  const Autocast outer(DType::bf16);
  {
    const Autocast inner(DType::fp32);
    EXPECT_NEAR(matmul(ones, transpose(ones)).value().item(), 300.6, 0.01);
  }
  const Var product = matmul(ones, transpose(ones));
  EXPECT_EQ(product.dtype(), DType::bf16);
  EXPECT_EQ(product.value().item(), 300);  // a BF16 sum would stall at 256
  EXPECT_EQ(sum(product).dtype(), DType::fp32);
  EXPECT_EQ((product * 2).dtype(), DType::bf16);
}

TEST(Dropout, ActsOnlyInTrainingAndDrawsAFreshMaskEachTime) {
  const Var x = Var(zeros({4000})) + 1;
  EXPECT_TRUE(same_bits(dropout(x, 0.5F).value(), x.value()));
  const Tape training;
  EXPECT_NEAR(mean(dropout(x, 0.5F)).value().item(), 1, 0.06);
  EXPECT_FALSE(same_bits(dropout(x, 0.5F).value(), dropout(x, 0.5F).value()));
}

TEST(Parameters, HaveUniqueNamesAndNoMemoryUntilInitialised) {
  const int64_t before = memory_use(device()).bytes;
  Module root;
  Module inner(&root, "inner");
  Linear layer(&inner, "layer", 300, 200);
  EXPECT_EQ(layer.weight.name(), "inner.layer.weight");
  EXPECT_EQ(root.parameter_count(), 60200);
  EXPECT_EQ(memory_use(device()).bytes, before);
  EXPECT_TRUE(fails_with({"inner.layer", "initialize"}, [&] { layer(zeros({1, 300})); }));
  EXPECT_TRUE(fails_with({"inner.layer", "taken"}, [&] { const Linear twin(&inner, "layer", 1, 1); }));
}

TEST(Parameters, ThePaddingRowOfAnEmbeddingIsNotTrained) {
  Embedding table(nullptr, "table", 3, 1, {.padding = 1});
  table.initialize(1, device());
  Tape tape;
  tape.backward(sum(table(ids_of({4}, {0, 1, 1, 0}))));
  EXPECT_EQ(doubles(table.weight.gradient()), (Doubles{2, 0, 0}));
}

}  // namespace
}  // namespace mantissa::test
