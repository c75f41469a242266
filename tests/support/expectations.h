#pragma once

#include <gtest/gtest.h>

#include <functional>
#include <string>
#include <vector>

#include "core/tensor.h"
#include "tests/support/backend.h"

namespace mantissa::test {

using Doubles = std::vector<double>;
using Words = std::vector<std::string>;

// These make tensors on the device under test.
inline Tensor blank(const Shape& shape, DType dtype = DType::fp32) {
  return Tensor::empty(shape, dtype, device());
}
inline Tensor zeros(const Shape& shape, DType dtype = DType::fp32) {
  return Tensor::zeros(shape, dtype, device());
}
inline Tensor scalar(float value) { return Tensor::scalar(value, device()); }
Tensor tensor_of(const Shape& shape, const std::vector<float>& values);
Tensor ids_of(const Shape& shape, const std::vector<int32_t>& values);
// Normal values from the standard library's generator, so that they owe nothing to ours.
Tensor random_tensor(const Shape& shape, unsigned seed, DType dtype = DType::fp32, float deviation = 1);
Tensor random_ids(const Shape& shape, int32_t vocabulary, unsigned seed, Device on = device());

// Of a floating or an int32 tensor.
Doubles doubles(const Tensor& tensor);
void set(const Tensor& tensor, int64_t index, double value);

// Every difference is within `tolerance` times the largest expected magnitude.
testing::AssertionResult close(const Doubles& actual, const Doubles& expected, double tolerance);
testing::AssertionResult close(const Tensor& actual, const Doubles& expected, double tolerance);
testing::AssertionResult same_bits(const Tensor& actual, const Tensor& expected);

testing::AssertionResult mentions(const std::string& text, const Words& words);
// It throws `Error`, with all the words in its message.
testing::AssertionResult fails_with(const Words& words, const std::function<void()>& action);

// What one rounding to the dtype may cost, with room for FP32's sums.
double tolerance_of(DType dtype);
// The same for the result of a GEMM whose operands have this format.
double gemm_tolerance(DType dtype, std::string_view format);

// A test's name from a format's or a preset's.
std::string as_test_name(std::string_view name);

}  // namespace mantissa::test
