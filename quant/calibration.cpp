#include "quant/calibration.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <set>

#include "autograd/forward_context.h"
#include "autograd/node.h"
#include "autograd/ops.h"
#include "autograd/quantized_linear.h"
#include "core/check.h"
#include "core/text.h"

namespace mantissa {
namespace {

constexpr size_t kFewestDistinctTokens = 8;

class InputObserver final : public LinearObserver {
 public:
  void rounded(const Parameter& weight, int operand, const Tensor& source, const QuantizedTensor& /*matrix*/,
               bool /*transposed*/) override {
    if (operand == 0 && !weight.is_router()) sums.at(&weight).add(source.matrix());
  }

  std::map<const Parameter*, InputSums> sums;
};

}  // namespace

InputStatistics finite_statistics(InputSums& sums, const Linear& layer) {
  InputStatistics statistics = sums.finish();
  require(std::ranges::all_of(statistics.mean_square, [](float square) { return std::isfinite(square); }),
          "the inputs of {} are not finite, or overflow when squared, so the model cannot be calibrated; "
          "check it with `mantissa eval`",
          layer.name());
  return statistics;
}

Calibration::Calibration(LanguageModel& model, const Batches& batches, Device device) {
  const NoTape not_training;
  for (Module* embedding : model.embeddings()) embedding->initialize(1, device);
  std::set<int32_t> distinct;
  for (int64_t index = 0; index < batches.count; ++index) {
    const Tensor tokens = batches.at(index).inputs.to(Device::cpu);
    distinct.insert(tokens.ints().begin(), tokens.ints().end());
    const LanguageModel::Embedded start = model.embed(tokens.to(device));
    parts_.push_back({start.x.stream.value(), start.turns});
  }
  if (distinct.size() < kFewestDistinctTokens)
    defect_ =
        fmt::format("the calibration text has only {}", counted(std::ssize(distinct), "distinct token"));
}

std::vector<InputStatistics> Calibration::measure(DecoderLayer& block, bool with_gram,
                                                  const Progress& progress) const {
  InputObserver observer;
  const std::vector<Projection> projections = block.projections();
  for (const Projection& projection : projections) {
    const Parameter& weight = projection.layer->weight;
    observer.sums.try_emplace(&weight, weight.shape()[1], parts_[0].stream.device(), with_gram);
  }
  const NoTape not_training;
  const ContextScope scope({.hooks = {.observer = &observer}});
  for (size_t done = 0; const Part& part : parts_) {
    block.forward({part.stream}, part.cos_sin, {}, nullptr);
    progress(static_cast<double>(++done) / static_cast<double>(parts_.size()));
  }
  std::vector<InputStatistics> statistics(projections.size());
  std::ranges::transform(projections, statistics.begin(), [&](const Projection& projection) {
    return finite_statistics(observer.sums.at(&projection.layer->weight), *projection.layer);
  });
  return statistics;
}

void Calibration::pass_through(DecoderLayer& block) {
  const NoTape not_training;
  for (Part& part : parts_) {
    const Residual out = block.forward({part.stream}, part.cos_sin, {}, nullptr);
    part.stream = (out.stream + out.branch).value();
  }
}

}  // namespace mantissa
