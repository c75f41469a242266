#include "python/native/arrays.h"

#include <unistd.h>

#include <algorithm>
#include <array>

#include "core/check.h"
#include "core/device_runtime.h"
#include "core/gpu.h"

namespace mantissa::python {
namespace {

using Code = nb::dlpack::dtype_code;

constexpr nb::dlpack::dtype scalar(Code code, uint8_t bits) { return {static_cast<uint8_t>(code), bits, 1}; }

struct DTypeRow {
  DType ours;
  nb::dlpack::dtype theirs;
};

constexpr auto kDTypes = std::to_array<DTypeRow>({{DType::fp32, scalar(Code::Float, 32)},
                                                  {DType::bf16, scalar(Code::Bfloat, 16)},
                                                  {DType::fp16, scalar(Code::Float, 16)},
                                                  {DType::int32, scalar(Code::Int, 32)},
                                                  {DType::u8, scalar(Code::UInt, 8)}});

bool can_read_in_place(const Tensor& tensor) {
  const auto first = reinterpret_cast<uintptr_t>(tensor.data());
  constexpr uintptr_t kVectorBytes = 16;
  if (tensor.device() == Device::cuda) return first % kVectorBytes == 0;
  static const auto kPage = static_cast<uintptr_t>(getpagesize());
  const uintptr_t last = first + tensor.bytes() - 1;
  return first % size_of(tensor.dtype()) == 0 && (last / kPage == (last + Tensor::kReadableSlack) / kPage ||
                                                  runtime_of(Device::cpu).allocator().holds(tensor.data()));
}

}  // namespace

Sizes sizes_of(const Array& array) { return {array.shape_ptr(), array.shape_ptr() + array.ndim()}; }

Tensor borrowed(const Array& array) {
  const auto* row = std::ranges::find(kDTypes, array.dtype(), &DTypeRow::theirs);
  require(row != kDTypes.end(), "the array's dtype is none of float32, bfloat16 and float16");
  require(array.size() > 0, "the array is empty");
  const int64_t columns = array.ndim() == 0 ? 1 : array.shape_ptr()[array.ndim() - 1];
  // The deleter holds the array, and the array its owner.
  const std::shared_ptr<std::byte> elements(static_cast<std::byte*>(const_cast<void*>(array.data())),
                                            [array](std::byte* /*unowned*/) {});
  const Tensor view =
      Tensor::borrow(elements, {static_cast<int64_t>(array.size()) / columns, columns}, row->ours,
                     array.device_type() == nb::device::cuda::value ? Device::cuda : Device::cpu);
  return can_read_in_place(view) ? view : view.clone();
}

Exported exported(const Tensor& tensor, const Sizes& sizes) {
  const nb::capsule owner(new Tensor(tensor), [](void* kept) noexcept { delete static_cast<Tensor*>(kept); });
  const bool on_gpu = tensor.device() == Device::cuda;
  return {tensor.data(),
          sizes.size(),
          sizes.data(),
          owner,
          nullptr,
          std::ranges::find(kDTypes, tensor.dtype(), &DTypeRow::ours)->theirs,
          on_gpu ? nb::device::cuda::value : nb::device::cpu::value,
          on_gpu ? static_cast<int>(&cuda::gpu() - cuda::survey().gpus.data()) : 0};
}

Exported exported(const Tensor& tensor) {
  return exported(tensor, {tensor.shape().begin(), tensor.shape().end()});
}

}  // namespace mantissa::python
