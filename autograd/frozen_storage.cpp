#include "autograd/frozen_storage.h"

#include "core/check.h"
#include "kernels/quantize.h"

namespace mantissa {
namespace {

// Values are generated in chunks of this many elements, so that a large table never exists twice in memory.
constexpr int64_t kStretch = int64_t{1} << 20;

}  // namespace

void FrozenStorage::move_in(Parameter& parameter, const std::shared_ptr<FrozenStorage>& storage,
                            uint64_t seed) {
  storage->shape_ = parameter.shape();
  const bool whole = storage->local_shape_ == parameter.shape();
  const auto earlier =
      parameter.has_value() && !parameter.storage_->split_over() && !parameter.storage_->is_absent_somewhere()
          ? parameter.storage_->packed()
          : std::nullopt;
  if (earlier || parameter.packed_source_) {
    require(
        whole,
        "{} is quantised already, so `tensor_parallel` cannot cut it; start from the model before quantising",
        parameter.name());
    storage->hold((earlier ? *earlier : parameter.packed_source_()).to(storage->device_));
  } else {
    storage->source_ = parameter.has_value() ? copy_of(parameter.gathered()) : parameter.initializer_;
    storage->stream_ = RandomStream::named(seed, parameter.name());
    if (parameter.packed_format_) {
      // Quantise the whole matrix before cutting it, so that its scales do not depend on the layout.
      const Tensor non_finite = Tensor::zeros({}, DType::int32, storage->device_);
      const QuantizedTensor all = kernels::quantize(storage->evaluated(DType::fp32, storage->device_),
                                                    *parameter.packed_format_, {.non_finite = non_finite});
      storage->hold({{{whole ? all : storage->own_codes(all)}}});
      require(non_finite.to(Device::cpu).ints()[0] == 0, "{} has non-finite values", parameter.name());
    } else {
      storage->assign(storage->source_, storage->stream_);
    }
    if (parameter.has_value() || storage->packed_)
      storage->source_ = nullptr;  // the initializer holds a copy of the weights
  }
  parameter.initializer_ = nullptr;
  parameter.storage_ = storage;
  parameter.local_shape_ = storage->local_shape_;
}

void FrozenStorage::assign_packed(Parameter& parameter, std::function<PackedWeight()> source) {
  parameter.frozen_ = true;
  parameter.packed_format_ = {};
  parameter.packed_source_ = std::move(source);
  parameter.storage_ = nullptr;
}

Tensor FrozenStorage::value(DType dtype) {
  if (const auto weight = packed()) return kernels::dequantize(weight->matrix(), dtype).flat();
  return kernels::converted(fetch(), dtype);
}

Tensor FrozenStorage::gathered() {
  return source_ ? evaluated(DType::fp32, device_) : joined(value(DType::fp32).reshape(local_shape_));
}

void FrozenStorage::assign(const Initializer& values, const RandomStream& stream) {
  source_ = values;
  stream_ = stream;
  const DType dtype = shape_.rank() >= 2 ? compute_ : DType::fp32;
  store(local_shape_ == shape_ ? evaluated(dtype, device_).flat()
                               : kernels::converted(own_part(evaluated(DType::fp32, device_)).flat(), dtype));
  if (dtype == DType::fp32) source_ = nullptr;
}

std::optional<PackedWeight> FrozenStorage::packed() {
  std::optional<PackedWeight> weight = packed_;
  if (weight) weight->pieces[0].matrix.codes = fetch().reshape(codes_shape_);
  return weight;
}

Tensor FrozenStorage::remade(int64_t first) const {
  Tensor values = Tensor::empty({std::min(kStretch, shape_.elements() - first)});
  initialize(values, source_, {stream_, first});
  return values;
}

Tensor FrozenStorage::evaluated(DType dtype, Device device) const {
  Tensor values = Tensor::empty(shape_, dtype, device);
  for (int64_t first = 0; first < values.elements(); first += kStretch) {
    const Tensor part = values.flat().slice(first, std::min(kStretch, values.elements() - first));
    const Tensor exact = dtype == DType::fp32 ? part : Tensor::empty(part.shape(), DType::fp32, device);
    initialize(exact, source_, {stream_, first});
    if (dtype != DType::fp32) kernels::convert(exact, part);
  }
  return values;
}

QuantizedTensor FrozenStorage::own_codes(const QuantizedTensor& whole) const {
  // Cutting a matrix of row numbers, and one of column numbers, shows which of each this rank holds.
  const auto own_indices = [&](bool of_rows) {
    const Tensor numbers = Tensor::empty(shape_);
    for (int64_t index = 0; float& number : numbers.floats()) {
      number = static_cast<float>(of_rows ? index / shape_[1] : index % shape_[1]);
      ++index;
    }
    const Tensor own = own_part(numbers);
    std::vector<int64_t> indices(local_shape_[of_rows ? 0 : 1]);
    for (int64_t place = 0; int64_t & index : indices)
      index = static_cast<int64_t>(own.floats()[place++ * (of_rows ? own.columns() : 1)]);
    return indices;
  };
  return select(whole.to(Device::cpu), own_indices(true), own_indices(false)).to(device_);
}

void FrozenStorage::hold(const PackedWeight& weight) {
  const Tensor codes = std::exchange(packed_.emplace(weight).pieces[0].matrix.codes, {});
  codes_shape_ = codes.shape();
  store(codes.flat());
}

}  // namespace mantissa
