#include "inference/session.h"

#include <cmath>

#include "autograd/node.h"
#include "autograd/precision_plan.h"
#include "inference/paged_model.h"
#include "train/trainer.h"

namespace mantissa {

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
  Tensor out;
  run([&] { out = logits_of(all, all.hidden.value().matrix().slice(first, count)); });
  return out;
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
