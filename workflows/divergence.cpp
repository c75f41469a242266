#include "workflows/divergence.h"

#include <algorithm>
#include <cmath>
#include <cstring>

#include "autograd/chunked_head.h"
#include "autograd/node.h"
#include "autograd/parameter_storage.h"
#include "core/check.h"
#include "quant/calibration.h"
#include "train/trainer.h"
#include "workflows/inputs.h"

namespace mantissa {
namespace {

// A model that has run on all of the windows, and of which only the embeddings and the head are left.
struct StreamedModel {
  StreamedModel(const ModelFolder& folder, const Batches& windows, Device device, const Progress& progress)
      : model(load_frozen(folder)), streams(*model, windows, device) {
    for (double done = 0; DecoderLayer * layer : model->layers()) {
      layer->initialize(1, device);
      streams.pass_through(*layer);
      for (Parameter* parameter : layer->parameters()) ParameterStorage::release(*parameter);
      progress(++done / static_cast<double>(folder.config().layers));
    }
    for (Module* module : model->outputs()) module->initialize(1, device);
  }

  Logits logits(int64_t batch) const { return model->logits({streams.stream(batch)}); }

  std::unique_ptr<LanguageModel> model;
  Calibration streams;
};

}  // namespace

Loss Divergence::add(const Logits& model, const Logits& reference, const Tensor& targets) {
  ChunkedHead head(model, targets, &reference);
  head.finish();
  const std::vector<float> totals = head.totals().to_floats();
  sums_ = {sums_[0] + totals[kernels::kDivergence], sums_[1] + totals[kernels::kCounted],
           sums_[2] + totals[kernels::kTopsAgree]};
  return {head.totals().slice(kernels::kCrossEntropy, 1), head.totals().slice(kernels::kCounted, 1)};
}

void Divergence::sum_over(const Communicator& ranks) {
  auto own = std::exchange(sums_, {});
  for (const std::string& bytes :
       ranks.host_all_gather({reinterpret_cast<const char*>(own.data()), sizeof own})) {
    std::memcpy(own.data(), bytes.data(), sizeof own);
    std::ranges::transform(sums_, own, sums_.begin(), std::plus());
  }
}

double Divergence::kl() const {
  require(std::isfinite(sums_[0]),
          "the divergence is non-finite; check each of the two models with `mantissa eval`");
  return std::max(sums_[0], 0.0) / std::max(sums_[1], 1.0);
}

Divergence divergence_by_blocks(const ModelFolder& model, const ModelFolder& reference,
                                const Batches& windows, Device device, const Progress& progress) {
  Divergence divergence;
  Trainer::run_on(device, [&] {
    const NoTape not_training;
    const StreamedModel theirs(reference, windows, device, [&](double share) { progress(share / 3); });
    const StreamedModel ours(model, windows, device, [&](double share) { progress((1 + share) / 3); });
    for (int64_t index = 0; index < windows.count; ++index)
      divergence.add(ours.logits(index), theirs.logits(index), windows.at(index).targets.to(device));
  });
  return divergence;
}

}  // namespace mantissa
