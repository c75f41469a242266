#include "tests/support/expectations.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <random>

#include "core/error.h"
#include "kernels/elementwise.h"

namespace mantissa::test {

Tensor tensor_of(const Shape& shape, const std::vector<float>& values) {
  return Tensor::from_floats(shape, values).to(device());
}
Tensor ids_of(const Shape& shape, const std::vector<int32_t>& values) {
  return Tensor::from_ints(shape, values).to(device());
}

Tensor random_tensor(const Shape& shape, unsigned seed, DType dtype, float deviation) {
  std::mt19937 generator(seed);
  std::normal_distribution<float> normal(0, deviation);
  const Tensor tensor = Tensor::empty(shape);
  for (float& value : tensor.floats()) value = normal(generator);
  return kernels::converted(tensor, dtype).to(device());
}

Tensor random_ids(const Shape& shape, int32_t vocabulary, unsigned seed, Device on) {
  std::mt19937 generator(seed);
  Tensor tensor = Tensor::empty(shape, DType::int32);
  for (int32_t& id : tensor.ints()) id = static_cast<int32_t>(generator() % vocabulary);
  return tensor.to(on);
}

Doubles doubles(const Tensor& tensor) {
  if (tensor.dtype() == DType::int32) {
    const Tensor ids = tensor.to(Device::cpu);
    return {ids.ints().begin(), ids.ints().end()};
  }
  const std::vector<float> values = tensor.to_floats();
  return {values.begin(), values.end()};
}

void set(const Tensor& tensor, int64_t index, double value) {
  tensor.flat().slice(index, 1).copy_from(tensor.dtype() == DType::int32
                                              ? Tensor::from_ints({1}, {static_cast<int32_t>(value)})
                                              : Tensor::from_floats({1}, {static_cast<float>(value)}));
}

testing::AssertionResult close(const Doubles& actual, const Doubles& expected, double tolerance) {
  if (actual.size() != expected.size()) {
    return testing::AssertionFailure() << actual.size() << " values, not " << expected.size();
  }
  double largest = 0;
  for (const double value : expected)
    largest = std::isfinite(value) ? std::max(largest, std::abs(value)) : largest;
  for (size_t i = 0; i < actual.size(); ++i) {
    if (actual[i] == expected[i] || std::abs(actual[i] - expected[i]) <= tolerance * largest) continue;
    return testing::AssertionFailure() << "value " << i << " is " << actual[i] << ", not " << expected[i]
                                       << " (the largest is " << largest << ")";
  }
  return testing::AssertionSuccess();
}

testing::AssertionResult close(const Tensor& actual, const Doubles& expected, double tolerance) {
  return close(doubles(actual), expected, tolerance);
}

testing::AssertionResult same_bits(const Tensor& actual, const Tensor& expected) {
  if (actual.bytes() == expected.bytes() &&
      std::memcmp(actual.to(Device::cpu).data(), expected.to(Device::cpu).data(), actual.bytes()) == 0) {
    return testing::AssertionSuccess();
  }
  return testing::AssertionFailure() << "the tensors differ";
}

testing::AssertionResult mentions(const std::string& text, const Words& words) {
  for (const std::string& word : words) {
    if (text.find(word) == std::string::npos)
      return testing::AssertionFailure() << "no '" << word << "' in: " << text;
  }
  return testing::AssertionSuccess() << text;
}

testing::AssertionResult fails_with(const Words& words, const std::function<void()>& action) {
  try {
    action();
  } catch (const Error& error) {
    return mentions(error.what(), words);
  }
  return testing::AssertionFailure() << "nothing was thrown";
}

double tolerance_of(DType dtype) {
  if (dtype == DType::fp32) return 5e-6;
  return dtype == DType::bf16 ? 0x1.1p-8 : 0x1.1p-11;
}

double gemm_tolerance(DType dtype, std::string_view format) {
  const bool packed = format != "fp32" && format != "tf32" && format != "bf16" && format != "fp16";
  return (dtype == DType::fp32 ? 0 : tolerance_of(dtype)) +
         (packed ? kBackend.packed_sum_error : kBackend.sum_error);
}

std::string as_test_name(std::string_view name) {
  std::string plain(name);
  std::ranges::replace(plain, '-', '_');
  return plain;
}

}  // namespace mantissa::test
