#include "quant/fisher.h"

#include <cmath>
#include <map>

#include "autograd/forward_context.h"
#include "autograd/node.h"
#include "autograd/ops.h"
#include "autograd/quantized_linear.h"
#include "core/check.h"
#include "inference/sampling.h"
#include "kernels/layout.h"
#include "quant/matrices.h"

namespace mantissa {
namespace {

constexpr int64_t kLogitRows = 128;

class GradientObserver final : public LinearObserver {
 public:
  struct Sums {
    InputSums inputs, gradients;
    Tensor last_input{};
  };

  void rounded(const Parameter& weight, int operand, const Tensor& source, const QuantizedTensor& /*matrix*/,
               bool /*transposed*/) override {
    if (operand == 0 && !weight.is_router()) sums.at(&weight).last_input = source.matrix();
  }

  void before_backward(Parameter& weight, const kernels::ColumnwiseOperand& /*saved_input*/,
                       const Tensor& gradient) override {
    if (weight.is_router()) return;
    Sums& own = sums.at(&weight);
    const Tensor by_channel = kernels::transpose(gradient.matrix(), 0, 1);
    std::vector<float> norms = column_dots(by_channel, by_channel);
    for (float& norm : norms) norm = std::sqrt(norm);
    own.inputs.add(std::exchange(own.last_input, {}), norms);
    own.gradients.add(gradient.matrix());
  }

  std::map<const Parameter*, Sums> sums;
};

// Draws a token from the model at each position. `first` numbers the draws.
Tensor drawn_targets(const Logits& logits, const Shape& shape, int64_t first) {
  const NoTape not_training;
  const Tensor hidden = logits.hidden.value().matrix(), drawn = Tensor::empty(shape, DType::int32);
  for (int64_t row = 0; row < hidden.rows(); row += kLogitRows) {
    const Var part =
        Logits{hidden.slice(row, std::min(kLogitRows, hidden.rows() - row)), logits.head, logits.cap};
    const Tensor values = part.value().to(Device::cpu);
    for (int64_t at = 0; at < values.rows(); ++at)
      drawn.ints()[row + at] =
          Sampling{.temperature = 1}.choose(values.slice(at, 1).floats(), first + row + at);
  }
  return drawn.to(hidden.device());
}

}  // namespace

FisherCalibration::FisherCalibration(LanguageModel& model, const Batches& batches, Device device,
                                     const Progress& progress) {
  require(model.config().dropout == 0,
          "yaqa needs a model without dropout; save it, and compress the folder");
  Calibration streams(model, batches, device);
  defect_ = streams.defect();
  model.initialize(1, device);
  for (DecoderLayer* block : model.layers()) {
    before_blocks_.push_back(streams);
    streams.pass_through(*block);
    progress(static_cast<double>(before_blocks_.size()) / static_cast<double>(2 * model.config().layers));
  }
  for (int64_t index = 0, draws = 0; index < batches.count; ++index) {
    Tape tape;
    const Var stream = Var::leaf(streams.stream(index));
    const Logits logits = model.logits({stream});
    const Tensor targets = drawn_targets(logits, batches.at(index).inputs.shape(), draws);
    draws += targets.elements();
    cross_entropy(logits, targets).backward(tape, Tensor::scalar(1, device));
    gradients_.push_back(stream.gradient());
    progress(0.5 + static_cast<double>(index + 1) / static_cast<double>(2 * batches.count));
  }
}

std::vector<LayerStatistics> FisherCalibration::measure(DecoderLayer& block, const Progress& progress) {
  const Calibration streams = std::move(before_blocks_.back());
  before_blocks_.pop_back();
  GradientObserver observer;
  for (const Projection& projection : block.projections()) {
    const Parameter& weight = projection.layer->weight;
    const Device device = gradients_[0].device();
    observer.sums.emplace(&weight, GradientObserver::Sums{{weight.shape()[1], device, true},
                                                          {weight.shape()[0], device, true}});
  }
  for (int64_t index = 0; Tensor & gradient : gradients_) {
    const ContextScope scope({.hooks = {.observer = &observer}});
    Tape tape;
    const Var stream = Var::leaf(streams.stream(index));
    const Residual out = block.forward({stream}, streams.cos_sin(index), {}, nullptr);
    tape.backward(out.stream + out.branch, gradient);
    gradient = stream.gradient();
    progress(static_cast<double>(++index) / static_cast<double>(gradients_.size()));
  }
  std::vector<LayerStatistics> statistics;
  statistics.reserve(observer.sums.size());
  for (const Projection& projection : block.projections()) {
    GradientObserver::Sums& sums = observer.sums.at(&projection.layer->weight);
    statistics.push_back({finite_statistics(sums.inputs, *projection.layer),
                          finite_statistics(sums.gradients, *projection.layer)});
  }
  return statistics;
}

}  // namespace mantissa
