#include "optim/flat_parameters.h"

#include <algorithm>

#include "kernels/backend.h"
#include "kernels/elementwise.h"
#include "kernels/optimizer.h"

namespace mantissa {
namespace {

constexpr int64_t kGranule = kernels::AdamWBuffers::kGranule;

Tensor view(const Tensor& buffer, const FlatParameters::Segment& segment) {
  const Shape& shape = segment.parameter->shape();
  return buffer.defined() ? buffer.slice(segment.first, shape.elements()).reshape(shape) : Tensor();
}

Tensor zeros(int64_t length, DType dtype, Device device) {
  Tensor buffer = Tensor::empty({length}, dtype, device);
  kernels::fill(buffer, 0);  // on every thread, since touching fresh pages is most of the start-up
  return buffer;
}

}  // namespace

FlatParameters::FlatParameters(const std::vector<Parameter*>& parameters, DType compute, uint64_t seed,
                               Device device) {
  require(!parameters.empty(), "the model has no parameters; declare each with `this` as its owner");
  int64_t length = 0;
  for (Parameter* parameter : parameters) {
    segments_.push_back({parameter, length});
    length += round_up(parameter->shape().elements(), kGranule);
  }
  masters_ = zeros(length, DType::fp32, device);
  if (compute != DType::fp32) rounded_ = zeros(length, compute, device);
  for (const Segment& segment : segments_) {
    segment.parameter->move_to(view(masters_, segment), view(rounded_, segment), seed);
  }
}

bool FlatParameters::holds_parameters() const {
  return std::ranges::all_of(segments_, [&](const Segment& segment) {
    return segment.parameter->value().data<float>() == masters_.data<float>() + segment.first;
  });
}

const Tensor& FlatParameters::gradients() {
  if (!gradients_.defined()) {
    gradients_ = zeros(masters_.elements(), DType::fp32, masters_.device());
    for (const Segment& segment : segments_) segment.parameter->gradient_ = view(gradients_, segment);
  }
  return gradients_;
}

Tensor FlatParameters::decay_mask() const {
  Tensor mask = Tensor::empty({masters_.elements() / kGranule}, DType::u8);
  for (const auto& [parameter, first] : segments_) {
    std::fill_n(mask.data<uint8_t>() + first / kGranule, ceil_div(parameter->shape().elements(), kGranule),
                parameter->shape().rank() >= 2 ? 1 : 0);
  }
  return mask;
}

}  // namespace mantissa
