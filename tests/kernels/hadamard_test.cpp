#include "kernels/hadamard.h"

#include "kernels/layout.h"
#include "tests/support/instruction_sets.h"
#include "tests/support/reference_formats.h"

namespace mantissa::test {
namespace {

MANTISSA_KERNEL_SUITE(Hadamard);

TEST_P(Hadamard, IsTheMatrixProductAlongEitherAxisWithTheSameBits) {
  constexpr std::array<uint32_t, 4> kWords{0x7F4A7C15, 0x9E3779B9, 0xD2511F53, 0xCD9E8D57};
  constexpr PhiloxWords kNegated{kWords[0], kWords[1], kWords[2], kWords[3]};
  std::string signs;
  for (int bit = 0; bit < 128; ++bit) signs += (kWords[bit / 32] >> bit % 32 & 1) != 0 ? '-' : '+';
  for (int size = 2; size <= kernels::Hadamard::kMaxSize; size *= 2) {
    for (const Shape& shape : {Shape{1, 1}, Shape{3, 64}, Shape{19, 333}}) {
      const Tensor x = random_tensor(shape, 1, size % 4 == 0 ? DType::bf16 : DType::fp32);
      const Tensor along = kernels::hadamard(x, 1, {size, kNegated});
      EXPECT_TRUE(close(along, reference_rotation(Matrix::of(x), size, signs).values, 1e-6)) << size;
      EXPECT_TRUE(same_bits(kernels::hadamard(kernels::transpose(x, 0, 1), 0, {size, kNegated}),
                            kernels::transpose(along, 0, 1)))
          << size;
      EXPECT_TRUE(close(kernels::inverse_hadamard(along, 1, {size, kNegated}), doubles(x), 2e-6)) << size;
      EXPECT_TRUE(same_bits(kernels::hadamard(x.to(Device::cpu), 1, {size, kNegated}), along)) << size;
    }
  }
  EXPECT_TRUE(fails_with({"power of two", "24"}, [] { kernels::hadamard(zeros({1, 48}), 1, {24}); }));
}

}  // namespace
}  // namespace mantissa::test
