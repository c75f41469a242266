#pragma once

#include <cstddef>
#include <memory>
#include <span>
#include <vector>

#include "core/device.h"
#include "core/dtype.h"
#include "core/shape.h"

namespace mantissa {

// A contiguous, row-major array. As with `std::span`, a copy shares the elements, and a `const` tensor's
// elements can still be written.
class Tensor {
 public:
  static constexpr int64_t kReadableSlack = 256;

  Tensor() = default;

  static Tensor empty(const Shape& shape, DType dtype = DType::fp32, Device device = Device::cpu);
  static Tensor zeros(const Shape& shape, DType dtype = DType::fp32, Device device = Device::cpu);
  // A view of `elements`, which something else has allocated. On the CPU, kernels may read up to
  // `kReadableSlack` bytes past the end, so those must be readable too.
  static Tensor borrow(std::shared_ptr<std::byte> elements, const Shape& shape, DType dtype, Device device);
  static Tensor scalar(float value, Device device = Device::cpu);
  static Tensor from_floats(const Shape& shape, const std::vector<float>& values);
  static Tensor from_ints(const Shape& shape, const std::vector<int32_t>& values);

  bool defined() const { return storage_ != nullptr; }
  const Shape& shape() const { return shape_; }
  DType dtype() const { return dtype_; }
  Device device() const { return device_; }
  int64_t elements() const { return shape_.elements(); }
  int64_t bytes() const { return elements() * size_of(dtype_); }

  // The tensor seen as a matrix: the last axis gives the columns, all others the rows.
  int64_t rows() const { return shape_.rank() == 0 ? 1 : shape_.product(0, shape_.rank() - 1); }
  int64_t columns() const { return shape_.rank() == 0 ? 1 : shape_[-1]; }

  // Views of the same elements. `slice` takes `count` entries of the leading axis, from `first`.
  Tensor reshape(const Shape& shape) const;
  Tensor matrix() const { return reshape({rows(), columns()}); }
  Tensor flat() const { return reshape({elements()}); }
  Tensor slice(int64_t first, int64_t count) const;

  Tensor clone() const;
  // The tensor itself if it is on that device, and otherwise a copy.
  Tensor to(Device device) const;
  // The source may be on another device.
  void copy_from(const Tensor& source) const;
  void zero() const;

  // Direct access to the elements. These throw unless the tensor is on the CPU and is `fp32` or `int32`
  // respectively.
  std::span<float> floats() const;
  std::span<int32_t> ints() const;
  // Both copy to the host, from any floating-point dtype on any device. `item` needs exactly one element.
  std::vector<float> to_floats() const;
  float item() const;

  // The first element's address on the device, unchecked; null when undefined.
  template <class T = std::byte>
  T* data() const {
    return reinterpret_cast<T*>(storage_.get());
  }

  // Whether no other tensor shares this storage, in which case it is safe to overwrite.
  bool unshared() const { return storage_.use_count() == 1; }

 private:
  std::shared_ptr<std::byte> storage_;
  Shape shape_;
  DType dtype_ = DType::fp32;
  Device device_ = Device::cpu;
};

}  // namespace mantissa
