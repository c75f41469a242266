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

// Tensor cores slow down several times over on rows that are not whole vectors, as with GPT-2's 50,257
// logits. So on a GPU, a matrix that may be a head has rows of zeros after it.
Shape padded_shape(const Parameter& parameter, Device device) {
  const Shape& shape = parameter.shape();
  const bool may_be_head =
      shape.rank() == 2 && shape[0] > 8 && parameter.coverage() == Parameter::Coverage::fallback;
  return device == Device::cuda && may_be_head ? shape.with(0, round_up(shape[0], shape[0] < 1024 ? 8 : 64))
                                               : shape;
}

Tensor padded_view(const Tensor& buffer, const FlatParameters::Segment& segment) {
  const Shape shape = padded_shape(*segment.parameter, buffer.device());
  return buffer.slice(segment.first, shape.elements()).reshape(shape);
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
    segments_.push_back({parameter, length, round_up(padded_shape(*parameter, device).elements(), kGranule)});
    length += segments_.back().length;
  }
  masters_ = zeros(length, DType::fp32, device);
  if (compute != DType::fp32) rounded_ = zeros(length, compute, device);
  for (const Segment& segment : segments_) {
    segment.parameter->move_to(view(masters_, segment), view(rounded_, segment), seed);
    segment.parameter->padded_.value = padded_view(rounded_.defined() ? rounded_ : masters_, segment);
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
    for (const Segment& segment : segments_) {
      segment.parameter->gradient_ = view(gradients_, segment);
      segment.parameter->padded_.gradient = padded_view(gradients_, segment);
    }
  }
  return gradients_;
}

void FlatParameters::hold_gradients(size_t first, size_t count) {
  for (size_t i = first; i < first + count; ++i) segments_[i].parameter->gradient_in_flight_ = true;
}

void FlatParameters::release_gradients() {
  for (const Segment& segment : segments_) segment.parameter->gradient_in_flight_ = false;
}

Tensor FlatParameters::decay_mask() const {
  Tensor mask = Tensor::empty({masters_.elements() / kGranule}, DType::u8);
  for (const auto& [parameter, first, length] : segments_) {
    std::fill_n(mask.data<uint8_t>() + first / kGranule, length / kGranule,
                parameter->shape().rank() >= 2 ? 1 : 0);
  }
  return mask.to(masters_.device());
}

}  // namespace mantissa
