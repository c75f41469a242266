#include "optim/grid_settling.h"

#include <algorithm>
#include <cmath>

#include "autograd/parameter_storage.h"

namespace mantissa {
namespace {

// Not the head: it may be tied to the embedding, whose look-up reads the weights unquantised.
bool may_settle(const Parameter& parameter) { return !layer_name(parameter).empty() && !parameter.is_head(); }

}  // namespace

GridSettling::Step GridSettling::Step::of(const Precision& precision, const Schedule& lr, int64_t step) {
  using Phase = kernels::Oscillation::Phase;
  Step now;
  if (lr.steps() == 0) return now;
  const auto steps = static_cast<double>(lr.steps());
  const GridPull& pull = precision.pull;
  const double ramp = std::min((static_cast<double>(step) / steps - pull.start) / (1 - pull.start), 1.0);
  if (ramp > 0)
    now.pull_rate = static_cast<float>(std::min(pull.strength * std::pow(ramp, pull.power) * lr(step), 1.0));
  const OsciReset& reset = precision.osci_reset;
  const int64_t since = step - 1 - static_cast<int64_t>(reset.start * steps), place = since % reset.period;
  if (reset.threshold > 0 && since >= 0 && place <= reset.window)
    now.phase = std::array{Phase::start, Phase::watch,
                           Phase::reset}[(place > 0 ? 1 : 0) + (place == reset.window ? 1 : 0)];
  return now;
}

bool GridSettling::has_state(const Parameter& parameter, const Precision& precision) {
  return precision.osci_reset.threshold != 0 && may_settle(parameter);
}

GridSettling::GridSettling(const std::vector<FlatUnit>& units, const PrecisionPlan& plan)
    : units_(units), plan_(plan) {
  for (const FlatUnit& unit : units) {
    for (const FlatUnit::Segment& segment : unit.segments) {
      if (!has_state(*segment.parameter, plan.precision())) continue;
      for (const std::string_view name : kStateNames) {
        states_[segment.parameter].push_back(
            {std::string(name),
             FlatArray(flat_zeros(unit.overlap(segment).count, DType::fp32, unit.masters.device()))});
      }
    }
  }
}

std::span<const StateArray> GridSettling::state_of(const Parameter& parameter) const {
  const auto found = states_.find(&parameter);
  return found != states_.end() ? std::span(found->second) : std::span<const StateArray>();
}

// Tensor scales, tiles and rotations make a weight's rounded value depend on others, which may lie in another
// rank's slice. So each rank rounds the whole matrix, as its forward GEMM did.
Tensor GridSettling::grid_of(const FlatUnit& unit, const FlatUnit::Segment& segment) const {
  const QuantizedLinear& layer = plan_.layer_of(*segment.parameter);
  const bool reads_working = layer.weight_dtype() == unit.working().dtype();
  const Tensor weight = reads_working && unit.kept.defined()
                            ? leading(unit.kept.slice(segment.first, segment.length), segment.shape)
                            : unit.gather(reads_working ? unit.part_of(unit.working(), segment)
                                                        : unit.masters_of(segment).values(),
                                          segment);
  return unit.overlap_of(layer.forward_grid(weight), segment);
}

void GridSettling::apply(const Step& step, const Tensor& step_state, bool keeps_zeros) const {
  if (step.kind() == 0) return;
  for (const FlatUnit& unit : units_) {
    for (const FlatUnit::Segment& segment : unit.segments) {
      if (!may_settle(*segment.parameter) || !GridPull::suits(*plan_.recipe_of(*segment.parameter))) continue;
      Tensor grid = grid_of(unit, segment);
      unit.masters_of(segment).change([&](const Tensor& masters) {
        if (keeps_zeros) grid = masked_like(masters, grid);  // a rotation fills the zeros
        if (step.phase) {
          const std::span<const StateArray> state = state_of(*segment.parameter);
          kernels::track_oscillation(
              {masters, grid, state[0].array.values(), state[1].array.values(), state[2].array.values(),
               static_cast<float>(plan_.precision().osci_reset.threshold), *step.phase},
              step_state);
        }
        if (step.pull_rate > 0) kernels::pull_toward(masters, grid, step_state);
      });
    }
  }
}

}  // namespace mantissa
