#include "core/tensor.h"

#include <algorithm>
#include <cstring>

#include "core/check.h"
#include "core/codec.h"
#include "core/device_runtime.h"

namespace mantissa {
namespace {

template <class T>
Tensor from_values(const Shape& shape, DType dtype, const std::vector<T>& values) {
  require(shape.elements() == std::ssize(values), "{} values do not fill the shape {}", values.size(), shape);
  Tensor tensor = Tensor::empty(shape, dtype);
  std::ranges::copy(values, tensor.data<T>());
  return tensor;
}

template <class T>
std::span<T> elements_of(const Tensor& tensor, DType dtype) {
  require(tensor.defined(), "the tensor is undefined");
  require(tensor.device() == Device::cpu,
          "the tensor is on the GPU; read it with to_floats() or to(Device::cpu)");
  require(tensor.dtype() == dtype, "the tensor holds {}, not {}", tensor.dtype(), dtype);
  return {tensor.data<T>(), static_cast<size_t>(tensor.elements())};
}

}  // namespace

Tensor Tensor::empty(const Shape& shape, DType dtype, Device device) {
  Tensor tensor;
  tensor.shape_ = shape;
  tensor.dtype_ = dtype;
  tensor.device_ = device;
  Allocator& allocator = runtime_of(device).allocator();
  tensor.storage_.reset(allocator.allocate(tensor.bytes()),
                        [&allocator](std::byte* address) { allocator.deallocate(address); });
  return tensor;
}

Tensor Tensor::zeros(const Shape& shape, DType dtype, Device device) {
  Tensor tensor = empty(shape, dtype, device);
  tensor.zero();
  return tensor;
}

Tensor Tensor::borrow(std::shared_ptr<std::byte> elements, const Shape& shape, DType dtype, Device device) {
  require(elements != nullptr, "borrow: the address is null");
  Tensor tensor;
  tensor.storage_ = std::move(elements);
  tensor.shape_ = shape;
  tensor.dtype_ = dtype;
  tensor.device_ = device;
  return tensor;
}

Tensor Tensor::scalar(float value, Device device) {
  Tensor tensor = empty({}, DType::fp32, device);
  runtime_of(device).upload(tensor.data(), reinterpret_cast<const std::byte*>(&value), sizeof value);
  return tensor;
}

Tensor Tensor::from_floats(const Shape& shape, const std::vector<float>& values) {
  return from_values(shape, DType::fp32, values);
}

Tensor Tensor::from_ints(const Shape& shape, const std::vector<int32_t>& values) {
  return from_values(shape, DType::int32, values);
}

Tensor Tensor::reshape(const Shape& shape) const {
  require(defined(), "reshape: the tensor is undefined");
  require(shape.elements() == elements(), "reshape: {} cannot become {}", shape_, shape);
  Tensor view = *this;
  view.shape_ = shape;
  return view;
}

Tensor Tensor::slice(int64_t first, int64_t count) const {
  require(first >= 0 && count >= 0 && count <= shape_[0] - first, "slice: {} entries from {} do not fit {}",
          count, first, shape_);
  Tensor view = *this;
  view.shape_ = shape_.with(0, count);
  view.storage_ = {storage_, data() + first * shape_.product(1, shape_.rank()) * size_of(dtype_)};
  return view;
}

Tensor Tensor::clone() const {
  Tensor copy = empty(shape_, dtype_, device_);
  copy.copy_from(*this);
  return copy;
}

Tensor Tensor::to(Device device) const {
  if (!defined() || device == device_) return *this;
  Tensor copy = empty(shape_, dtype_, device);
  copy.copy_from(*this);
  return copy;
}

void Tensor::copy_from(const Tensor& source) const {
  require(defined() && source.defined(), "copy: the tensor is undefined");
  require(source.shape_ == shape_ && source.dtype_ == dtype_, "copy: {} {} does not match {} {}",
          source.dtype_, source.shape_, dtype_, shape_);
  if (source.device_ == device_) return runtime_of(device_).copy(data(), source.data(), bytes());
  if (source.device_ == Device::cpu) return runtime_of(device_).upload(data(), source.data(), bytes());
  constexpr int64_t kPiece = int64_t{16} << 20;  // copying in pieces limits the pinned staging memory
  for (int64_t first = 0; first < bytes(); first += kPiece) {
    const int64_t count = std::min(kPiece, bytes() - first);
    std::memcpy(data() + first, runtime_of(source.device_).download(source.data() + first, count)(), count);
  }
}

void Tensor::zero() const {
  require(defined(), "zero: the tensor is undefined");
  runtime_of(device_).zero(data(), bytes());
}

std::span<float> Tensor::floats() const { return elements_of<float>(*this, DType::fp32); }

std::span<int32_t> Tensor::ints() const { return elements_of<int32_t>(*this, DType::int32); }

std::vector<float> Tensor::to_floats() const {
  if (device_ != Device::cpu) return to(Device::cpu).to_floats();
  if (dtype_ != DType::bf16 && dtype_ != DType::fp16) return {floats().begin(), floats().end()};
  const ElementFormat format = element_of(dtype_);
  std::vector<float> values(elements());
  std::ranges::transform(elements_of<uint16_t>(*this, dtype_), values.begin(),
                         [&](uint16_t code) { return decode(format, code); });
  return values;
}

float Tensor::item() const {
  require(elements() == 1, "item: the shape {} is not one element", shape_);
  return to_floats()[0];
}

}  // namespace mantissa
