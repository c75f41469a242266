#include "analysis/probe.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <deque>
#include <map>

#include "analysis/layer_probe.h"
#include "autograd/forward_context.h"
#include "autograd/parameter_storage.h"
#include "autograd/precision_plan.h"
#include "core/check.h"
#include "nn/experts.h"
#include "train/micro_batches.h"
#include "train/trainer.h"

namespace mantissa::analysis {
namespace {

constexpr double kNegligibleShift = 5e-4;  // as a fraction of the loss

// The order of a token's experts does not matter.
void count_flips(const Tensor& rounded, const Tensor& exact, RoutingProbe& layer) {
  const int64_t active = exact.columns();
  for (int64_t choice = 0; const int32_t expert : rounded.ints()) {
    if (std::ranges::count(exact.ints().subspan(choice++ / active * active, active), expert) == 0)
      ++layer.flipped;
  }
  layer.choices += static_cast<double>(exact.elements());
}

class Prober final : public LinearObserver {
 public:
  Prober(Module& model, Device device, const std::vector<Precision>& precisions, const LossFunction& loss)
      : parameters_(model.parameters()),
        device_(device),
        loss_(loss),
        exact_(Precision("fp32"), parameters_, device) {
    std::ranges::remove_copy_if(parameters_, std::back_inserter(trained_), &Parameter::is_frozen);
    for (const Precision& precision : precisions) {
      plans_.emplace_back(precision, parameters_, device);
      Probe& probe = probes.emplace_back(Probe{precision.name});
      for (const Parameter* weight : trained_) {
        if (!layer_name(*weight).empty()) probe.layers.push_back({layer_name(*weight)});
      }
      for (const Parameter* router : parameters_) {
        if (router->is_router()) probe.routing.push_back({Experts::name_of(*router)});
      }
    }
  }

  // Probes every precision on one batch. `share` is this batch's weight in the mean over all batches.
  void take(const Batch& batch, int64_t index, double share) {
    batch_ = batch.to(device_);
    index_ = index;
    share_ = share;
    const double exact_loss = run(exact_, 1, this);
    const auto exact_choices = choices_;
    exact_gradients_.clear();
    for (Parameter* parameter : trained_) exact_gradients_.push_back(parameter->gradient().clone());
    for (size_t which = 0; which < probes.size(); ++which) {
      Probe& probe = probes[which];
      probe.exact_loss += share * exact_loss;
      probe.loss += share * compare(plans_[which], probe.gradient, &probe);
      for (RoutingProbe& layer : probe.routing) {
        if (choices_.contains(layer.name))
          count_flips(choices_.at(layer.name), exact_choices.at(layer.name), layer);
      }
      for (size_t gemm = 0; gemm < probe.by_gemm.size(); ++gemm) {
        PrecisionPlan plan(with_only(plans_[which].precision(), gemm), parameters_, device_);
        compare(plan, probe.by_gemm[gemm], nullptr);
      }
    }
  }

  // Called in the FP32 pass, at the point where a layer's input and output gradient are both available.
  void before_backward(Parameter& weight, const kernels::ColumnwiseOperand& saved_input,
                       const Tensor& upstream) override {
    if (layer_name(weight).empty() || weight.is_frozen()) return;
    const ContextScope unobserved(pass());
    const ExactLayer exact(weight, saved_input.matrix.codes, upstream.matrix());
    for (size_t which = 0; which < probes.size(); ++which)
      exact.measure(plans_[which], batch_.samples(), share_ * terms(), layer_of(probes[which], weight));
  }

  std::vector<Probe> probes;

 private:
  static LayerProbe& layer_of(Probe& probe, const Parameter& weight) {
    return *std::ranges::find(probe.layers, layer_name(weight), &LayerProbe::name);
  }

  ForwardContext pass() const { return {.random = {.step = index_, .samples = batch_.samples()}}; }
  double terms() const { return static_cast<double>(terms_in(batch_)); }

  // Runs forward and backward, and returns the mean loss. Leaves its gradients, times `scale`, in the
  // parameters.
  double run(PrecisionPlan& plan, float scale, LinearObserver* observer) {
    for (Parameter* parameter : trained_) parameter->gradient().zero();
    ForwardContext own = pass();
    own.precision.plan = &plan;
    own.hooks.observer = observer;
    const std::function routed = [this](const Parameter& router, const Tensor& choices) {
      choices_[Experts::name_of(router)] = choices;
    };
    own.hooks.routed = &routed;
    const ContextScope scope(own);
    const Autocast autocast(plan.precision().compute);
    Tape tape;
    const Loss loss = loss_(batch_);
    loss.backward(tape, Tensor::scalar(scale / static_cast<float>(terms()), device_));
    plan.forget_weights();
    return loss.sum().value().item() / std::max(loss.count().item(), 1.0F);
  }

  double compare(PrecisionPlan& plan, Agreement& whole, Probe* by_layer) {
    float scale = plan.precision().loss_scaling ? LossScaleOptions().initial : 1;
    double loss = run(plan, scale, nullptr);
    while (scale > 1 &&
           !std::ranges::all_of(trained_, [](Parameter* p) { return all_finite(p->gradient()); }))
      loss = run(plan, scale /= 16, nullptr);
    for (size_t index = 0; index < trained_.size(); ++index) {
      Parameter& parameter = *trained_[index];
      const Agreement part = agreement_of(parameter.gradient(), exact_gradients_[index], scale);
      add(whole, part);
      if (by_layer != nullptr && !layer_name(parameter).empty())
        add(layer_of(*by_layer, parameter).gradient, part);
    }
    return loss;
  }

  const std::vector<Parameter*>& parameters_;
  std::vector<Parameter*> trained_;
  Device device_;
  const LossFunction& loss_;
  PrecisionPlan exact_;
  std::deque<PrecisionPlan> plans_;
  Batch batch_;
  int64_t index_ = 0;
  double share_ = 1;
  std::vector<Tensor> exact_gradients_;
  std::map<std::string, Tensor> choices_;  // of each layer of experts, in the last run
};

void sum_over_ranks(const Communicator& ranks, std::vector<Probe>& probes) {
  std::vector<double*> numbers;
  const auto list = [&](Agreement& sums) {
    numbers.insert(numbers.end(), {&sums.exact, &sums.rounded, &sums.difference});
  };
  for (Probe& probe : probes) {
    numbers.insert(numbers.end(), {&probe.exact_loss, &probe.loss});
    list(probe.gradient);
    std::ranges::for_each(probe.by_gemm, list);
    for (RoutingProbe& layer : probe.routing) numbers.insert(numbers.end(), {&layer.flipped, &layer.choices});
    for (LayerProbe& layer : probe.layers) {
      numbers.push_back(&layer.loss_shift);
      list(layer.gradient);
      std::ranges::for_each(layer.products, list);
    }
  }
  std::vector<double> values(numbers.size());
  std::ranges::transform(numbers, values.begin(), [](double* number) { return std::exchange(*number, 0); });
  for (const std::string& bytes : ranks.host_all_gather(
           {reinterpret_cast<const char*>(values.data()), values.size() * sizeof(double)})) {
    std::memcpy(values.data(), bytes.data(), bytes.size());
    for (size_t index = 0; index < values.size(); ++index) *numbers[index] += values[index];
  }
}

}  // namespace

// Computed from the squared difference instead of a dot product, which keeps it accurate where the cosine is
// near 1.
double Agreement::cosine() const {
  if (difference == 0) return 1;
  const double unequal_lengths = std::pow(std::sqrt(exact) - std::sqrt(rounded), 2);
  return rounded == 0 ? 0 : 1 - (difference - unequal_lengths) / (2 * std::sqrt(exact * rounded));
}

double Probe::summed_loss_shift() const {
  double total = 0;
  for (const LayerProbe& layer : layers) total += layer.loss_shift;
  return total;
}

std::vector<const LayerProbe*> Probe::layers_to_keep() const {
  const double total = summed_loss_shift();
  if (!(total > kNegligibleShift * exact_loss)) return {};
  std::vector<const LayerProbe*> worst(layers.size());
  std::ranges::transform(layers, worst.begin(), [](const LayerProbe& layer) { return &layer; });
  std::ranges::sort(worst, std::greater{}, &LayerProbe::loss_shift);
  size_t count = 0;
  for (double carried = 0; carried < total / 2 && count < (layers.size() + 3) / 4; ++count)
    carried += worst[count]->loss_shift;
  worst.resize(count);
  return worst;
}

std::vector<Probe> probe(const World& world, Module& model, Device device,
                         const std::vector<Precision>& precisions, const Batches& batches,
                         const LossFunction& loss) {
  require(!any_is_spread(model.parameters()),
          "the model is spread over the ranks; save it, and probe a copy that no Engine holds");
  require(batches.count >= 1, "probing needs at least one batch");
  Prober prober(model, device, precisions, loss);
  Trainer::run_on(device, [&] {
    model.initialize(1, device);
    for (int64_t index = world.rank(); index < batches.count; index += world.size())
      prober.take(batches.at(index), index, 1 / static_cast<double>(batches.count));
  });
  sum_over_ranks(world, prober.probes);
  return prober.probes;
}

}  // namespace mantissa::analysis
