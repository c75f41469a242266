#include "inference/session.h"

#include <algorithm>
#include <cmath>

#include "autograd/chunked_head.h"
#include "autograd/node.h"
#include "autograd/parameter_storage.h"
#include "autograd/precision_plan.h"
#include "core/check.h"
#include "train/trainer.h"

namespace mantissa {
namespace {

Device device_of(const Module& model) {
  const std::vector<Parameter*>& parameters = model.parameters();
  require(!any_is_spread(parameters),
          "the model is spread over the ranks; save it, and load it into a model that no Engine holds");
  if (parameters.empty()) return Device::cpu;
  // Asking for a frozen parameter's value may convert all of it, so ask the smallest.
  const auto size = [](const Parameter* parameter) { return parameter->shape().elements(); };
  return std::ranges::min(parameters, {}, size)->value().device();
}

}  // namespace

InferenceSession::InferenceSession(Module& model, const Precision& precision, uint64_t seed)
    : device_(device_of(model)),
      seed_(seed),
      plan_(std::make_unique<PrecisionPlan>(precision.at_end(), model.parameters(), device_)) {}

InferenceSession::~InferenceSession() = default;

void InferenceSession::run(const std::function<void()>& forward) {
  if (current_context().precision.plan == plan_.get()) return forward();
  plan_->forget_weights();
  const ContextScope scope(
      {.random = {.seed = seed_}, .precision = {.plan = plan_.get(), .use_current_scales = true}});
  const Autocast autocast(plan_->precision().compute);
  const NoTape not_training;
  Trainer::run_on(device_, forward);
}

Tensor InferenceSession::logits(const Logits& all, int64_t first, int64_t count) {
  require(all.head != nullptr, "the logits have no head");
  const Tensor hidden = all.hidden.value().matrix().slice(first, count);
  Tensor out = Tensor::empty({count, all.head->shape()[0]}, DType::fp32, device_);
  if (count > 0) run([&] { PrecisionPlan::layer_for(*all.head)->forward(hidden, nullptr, out, false); });
  return capped(out, all.cap).value();
}

Evaluation InferenceSession::evaluate(const Batches& batches, const LossFunction& loss) {
  double sum = 0, count = 0;
  std::string non_finite;
  plan_->scales().signals().zero();
  run([&] {
    ForwardContext& context = current_context();
    for (int64_t index = 0; index < batches.count && non_finite.empty(); ++index) {
      const Batch batch = batches.at(index).to(device_);
      context.random.samples = batch.samples();
      const Loss terms = loss(batch);
      sum += terms.sum().value().item();
      count += terms.count().item();
      // Quantisation saturates an infinity, so the loss can stay finite and only the non-finite flag shows
      // it.
      if (std::isfinite(sum) && !plan_->scales().has_met_non_finite()) continue;
      context.hooks.first_non_finite = &non_finite;
      loss(batch).sum();
      context.hooks.first_non_finite = nullptr;
      if (non_finite.empty()) non_finite = "the loss";
    }
  });
  return {non_finite.empty() ? sum / (count > 0 ? count : 1) : NAN, std::llround(count), non_finite};
}

Evaluation InferenceSession::evaluate(const Batch& batch, const LossFunction& loss) {
  return evaluate(Batches{1, [&](int64_t /*index*/) { return batch; }}, loss);
}

}  // namespace mantissa
