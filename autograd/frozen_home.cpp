#include "autograd/frozen_home.h"

#include "core/check.h"
#include "kernels/quantize.h"

namespace mantissa {
namespace {

// A large table is made in stretches of this many elements, so that it never exists twice.
constexpr int64_t kStretch = int64_t{1} << 20;

}  // namespace

void FrozenHome::move_in(Parameter& parameter, const std::shared_ptr<FrozenHome>& home, uint64_t seed) {
  home->shape_ = parameter.shape();
  const bool whole = home->local_shape_ == parameter.shape();
  const auto earlier =
      parameter.has_value() && !parameter.home_->split_over() ? parameter.home_->packed() : std::nullopt;
  if (earlier || parameter.packed_source_) {
    require(
        whole,
        "{} is quantised already, so --tensor-parallel cannot cut it; start from the model before quantising",
        parameter.name());
    home->hold((earlier ? *earlier : parameter.packed_source_()).to(home->device_));
  } else {
    home->source_ = parameter.has_value() ? copy_of(parameter.gathered()) : parameter.initializer_;
    home->stream_ = RandomStream::named(seed, parameter.name());
    if (parameter.packed_format_) {
      const Tensor own = home->own_part(home->evaluated(DType::fp32, home->device_));
      const Tensor non_finite = Tensor::zeros({}, DType::int32, home->device_);
      home->hold({{{kernels::quantize(own, *parameter.packed_format_, {.non_finite = non_finite})}}});
      require(non_finite.to(Device::cpu).ints()[0] == 0, "{} has non-finite values", parameter.name());
    } else {
      home->assign(home->source_, home->stream_);
    }
    if (parameter.has_value() || home->packed_) home->source_ = nullptr;  // which holds a copy of the weights
  }
  parameter.initializer_ = nullptr;
  parameter.home_ = home;
  parameter.local_shape_ = home->local_shape_;
}

void FrozenHome::assign_packed(Parameter& parameter, std::function<PackedWeight()> source) {
  parameter.frozen_ = true;
  parameter.packed_format_ = {};
  parameter.packed_source_ = std::move(source);
  parameter.home_ = nullptr;
}

Tensor FrozenHome::value(DType dtype) {
  if (const auto weight = packed()) return kernels::dequantize(weight->matrix(), dtype).flat();
  return kernels::converted(fetch(), dtype);
}

Tensor FrozenHome::gathered() {
  return source_ ? evaluated(DType::fp32, device_) : joined(value(DType::fp32).reshape(local_shape_));
}

void FrozenHome::assign(const Initializer& values, const RandomStream& stream) {
  source_ = values;
  stream_ = stream;
  const DType dtype = shape_.rank() >= 2 ? compute_ : DType::fp32;
  store(local_shape_ == shape_ ? evaluated(dtype, device_).flat()
                               : kernels::converted(own_part(evaluated(DType::fp32, device_)).flat(), dtype));
  if (dtype == DType::fp32) source_ = nullptr;
}

std::optional<PackedWeight> FrozenHome::packed() {
  std::optional<PackedWeight> weight = packed_;
  if (weight) weight->pieces[0].matrix.codes = fetch().reshape(codes_shape_);
  return weight;
}

Tensor FrozenHome::remade(int64_t first) const {
  Tensor values = Tensor::empty({std::min(kStretch, shape_.elements() - first)});
  initialize(values, source_, {stream_, first});
  return values;
}

Tensor FrozenHome::evaluated(DType dtype, Device device) const {
  Tensor values = Tensor::empty(shape_, dtype, device);
  for (int64_t first = 0; first < values.elements(); first += kStretch) {
    const Tensor part = values.flat().slice(first, std::min(kStretch, values.elements() - first));
    const Tensor exact = dtype == DType::fp32 ? part : Tensor::empty(part.shape(), DType::fp32, device);
    initialize(exact, source_, {stream_, first});
    if (dtype != DType::fp32) kernels::convert(exact, part);
  }
  return values;
}

void FrozenHome::hold(const PackedWeight& weight) {
  const Tensor codes = std::exchange(packed_.emplace(weight).pieces[0].matrix.codes, {});
  codes_shape_ = codes.shape();
  store(codes.flat());
}

}  // namespace mantissa
