#include "optim/optimizer.h"

#include <fnmatch.h>

#include <algorithm>
#include <utility>

#include "autograd/ops.h"
#include "autograd/parameter_storage.h"
#include "core/check.h"
#include "core/named_table.h"
#include "kernels/optimizer.h"

namespace mantissa {
namespace {

constexpr int64_t kGranule = kernels::AdamWBuffers::kGranule;

bool matches(const std::string& pattern, const Parameter& parameter) {
  return fnmatch(pattern.c_str(), parameter.name().c_str(), 0) == 0;
}

const ParameterGroup& group_of(const Parameter& parameter, const OptimizerOptions& options) {
  static const ParameterGroup kDefault;
  for (const ParameterGroup& group : options.groups) {
    if (std::ranges::any_of(group.patterns,
                            [&](const std::string& pattern) { return matches(pattern, parameter); }))
      return group;
  }
  return kDefault;
}

const MatrixRule* as_matrix_rule(const UpdateRule& rule) { return dynamic_cast<const MatrixRule*>(&rule); }

// A rule for matrices leaves the other parameters to AdamW. Unless a group names it, it takes only the
// weights of the linear layers, and so neither embeddings nor the head.
std::string rule_of(const Parameter& parameter, const OptimizerOptions& options) {
  const std::string& of_group = group_of(parameter, options).rule;
  std::string name = lower_case(of_group.empty() ? options.rule : of_group);
  const bool is_layer = parameter.coverage() == Parameter::Coverage::recipe && !parameter.is_head();
  if (parameter.shape().rank() == 2 && (is_layer || !of_group.empty())) return name;
  return as_matrix_rule(*UpdateRule::named(name, options, Device::cpu)) != nullptr ? "adamw" : name;
}

}  // namespace

void require_groups_fit(const OptimizerOptions& options, const std::vector<Parameter*>& parameters) {
  const auto takes_the_rule = [&](const Parameter* p) {
    return !p->is_frozen() && rule_of(*p, options) == lower_case(options.rule);
  };
  require(lower_case(options.rule) == "adamw" || std::ranges::any_of(parameters, takes_the_rule),
          "`optimizer` {} is for the weights of linear layers, and this run trains none; adapters take adamw",
          options.rule);
  for (const ParameterGroup& group : options.groups) {
    if (!group.rule.empty()) UpdateRule::named(group.rule, options, Device::cpu);
    for (const std::string& pattern : group.patterns) {
      require(std::ranges::any_of(
                  parameters, [&](const Parameter* p) { return !p->is_frozen() && matches(pattern, *p); }),
              "the parameter group's pattern '{}' matches no trained parameter; names are like {}", pattern,
              parameters.empty() ? "none" : parameters.back()->name());
    }
    require(std::ranges::any_of(
                parameters,
                [&](const Parameter* p) { return !p->is_frozen() && &group_of(*p, options) == &group; }),
            "earlier groups take every parameter of the group '{}'; put that group before them",
            group.patterns[0]);
  }
}

Optimizer::Optimizer(const std::vector<FlatUnit>& units, const OptimizerOptions& options, DType compute)
    : compute_(compute) {
  for (const FlatUnit& unit : units) {
    for (auto first = unit.segments.begin(); first != unit.segments.end();) {
      const UpdateRule& rule = rule_for(*first->parameter, options, unit.masters.device());
      const auto end = std::find_if(first + 1, unit.segments.end(), [&](const auto& next) {
        return as_matrix_rule(rule) != nullptr ||
               &rule_for(*next.parameter, options, unit.masters.device()) != &rule ||
               &group_of(*next.parameter, options) != &group_of(*first->parameter, options);
      });
      add_range(unit, {first, end}, options);
      first = end;
    }
  }
  // The matrices of one round then have the same holders, and take their ranks about equally long.
  std::ranges::stable_sort(matrices_, std::greater(), [](const Range& range) {
    return std::pair(range.unit->holders.all->size(),
                     as_matrix_rule(*range.rule)->flops(*range.segment->parameter));
  });
}

std::vector<std::string> Optimizer::state_names(const Parameter& parameter, const OptimizerOptions& options) {
  std::vector<std::string> names;
  for (const UpdateRule::State& kind :
       UpdateRule::named(rule_of(parameter, options), options, Device::cpu)->state())
    names.emplace_back(kind.name);
  return names;
}

double Optimizer::bytes_per_weight(std::string_view rule, OptimizerState state) {
  const double each = state == OptimizerState::lean ? 1 + 4.0 / kernels::LeanArray::kGroup : sizeof(float);
  return each * static_cast<double>(UpdateRule::named(rule, {}, Device::cpu)->state().size());
}

double Optimizer::state_bytes(const std::vector<FlatUnit>& units, const OptimizerOptions& options) {
  double bytes = 0;
  for (const FlatUnit& unit : units) {
    for (const FlatUnit::Segment& segment : unit.segments)
      bytes += bytes_per_weight(rule_of(*segment.parameter, options), options.state) *
               static_cast<double>(unit.overlap(segment).count);
  }
  return bytes;
}

UpdateRule& Optimizer::rule_for(const Parameter& parameter, const OptimizerOptions& options, Device device) {
  const std::string name = rule_of(parameter, options);
  std::unique_ptr<UpdateRule>& rule = rules_[name];
  if (!rule) rule = UpdateRule::named(name, options, device);
  return *rule;
}

void Optimizer::add_range(const FlatUnit& unit, Segments segments, const OptimizerOptions& options) {
  const Device device = unit.masters.device();
  const ParameterGroup& group = group_of(*segments[0].parameter, options);
  UpdateRule& rule = rule_for(*segments[0].parameter, options, device);
  const auto in_slice = [&](int64_t in_unit) {
    return std::clamp<int64_t>(in_unit - unit.slice_first, 0, unit.masters.elements());
  };
  const int64_t first = in_slice(segments.front().first);
  const int64_t count = in_slice(segments.back().first + segments.back().length) - first;
  const std::vector<UpdateRule::State> kinds = rule.state();
  std::vector<FlatArray> state(kinds.size());
  std::ranges::transform(kinds, state.begin(), [&](const UpdateRule::State& kind) {
    return options.state == OptimizerState::lean ? FlatArray::lean_moments(kind.lean_form, count, device)
                                                 : FlatArray(flat_zeros(count, DType::fp32, device));
  });

  const Tensor decays = Tensor::zeros({count / kGranule}, DType::u8);
  for (const FlatUnit::Segment& segment : segments) {
    const FlatUnit::Overlap own = unit.overlap(segment);
    const int64_t offset = own.count > 0 ? own.in_slice - first : 0;
    if (group.weight_decay || segment.shape.rank() >= 2)
      std::fill_n(decays.data<uint8_t>() + offset / kGranule, ceil_div(own.count, kGranule), 1);
    rules_and_lr_scales_[segment.parameter] = {&rule, group.lr_scale};
    std::vector<StateArray>& arrays = states_[segment.parameter];
    for (size_t index = 0; index < kinds.size(); ++index)
      arrays.push_back({kinds[index].name, state[index].slice(offset, own.count)});
  }
  (as_matrix_rule(rule) != nullptr ? matrices_ : ranges_)
      .push_back({&rule, &unit, segments.data(), first, count, state, decays.to(device), group.lr_scale,
                  group.weight_decay.value_or(options.weight_decay)});
}

Tensor Optimizer::last_direction(const Parameter& parameter) const {
  std::vector<Tensor> state;
  for (const StateArray& own : state_of(parameter)) state.push_back(own.array.values());
  const auto [rule, lr_scale] = rules_and_lr_scales_.at(&parameter);
  return (rule->last_direction(state) * static_cast<float>(lr_scale)).value();
}

void Optimizer::update(const Tensor& step_state, bool keeps_zeros) {
  for (const auto& [name, rule] : rules_) rule->begin_step(step_state);
  for (const Range& range : ranges_) update_in_chunks(range, step_state);
  for (auto first = matrices_.begin(); first != matrices_.end();) {
    const Communicator* ranks = first->unit->holders.all;
    const auto end = std::find_if(first, first + std::min<int64_t>(ranks->size(), matrices_.end() - first),
                                  [&](const Range& range) { return range.unit->holders.all != ranks; });
    update_matrices({first, end}, step_state, keeps_zeros);
    first = end;
  }
}

void Optimizer::update_in_chunks(const Range& range, const Tensor& step_state) {
  const FlatUnit& unit = *range.unit;
  const bool is_lean = std::ranges::any_of(range.state, &FlatArray::is_lean) || unit.masters.is_lean();
  const int64_t chunk = is_lean ? lean_chunk_on(unit.masters.device()) : range.count;
  for (int64_t done = 0; done < range.count; done += chunk) {
    const int64_t first = range.first + done, count = std::min(chunk, range.count - done);
    const FlatArray masters = unit.masters.slice(first, count);
    ParameterSlice slice{masters.values(),
                         unit.gradients.slice(first, count),
                         unit.separate_rounded().defined() ? unit.rounded.slice(first, count) : Tensor(),
                         {},
                         range.decays.slice(done / kGranule, count / kGranule),
                         range.lr_scale,
                         range.weight_decay};
    for (const FlatArray& array : range.state) slice.state.push_back(array.slice(done, count).values());
    range.rule->update(slice, step_state);
    masters.store(slice.masters);
    for (size_t index = 0; const FlatArray& array : range.state)
      array.slice(done, count).store(slice.state[index++]);
  }
}

Tensor Optimizer::whole_proposal(const Range& range, const Tensor& step_state) const {
  const FlatUnit::Segment& segment = *range.segment;
  const Tensor gradients = range.unit->part_of(range.unit->gradients, segment);
  ParameterSlice slice{.gradients = gradients,
                       .proposal = Tensor::empty(gradients.shape(), DType::fp32, gradients.device())};
  const std::vector<StateArray>& state = state_of(*segment.parameter);
  for (const StateArray& own : state) slice.state.push_back(own.array.values());
  range.rule->update(slice, step_state);
  for (size_t index = 0; const StateArray& own : state) own.array.store(slice.state[index++]);
  return ParameterStorage::of(*segment.parameter).joined(range.unit->gather(slice.proposal, segment));
}

// Their holders' rank i finds the direction of the round's matrix i. The other ranks add zeros to it, so a
// sum hands it to all of them unchanged, and the result is the same on every layout.
void Optimizer::update_matrices(std::span<const Range> round, const Tensor& step_state,
                                bool keeps_zeros) const {
  const Communicator& ranks = *round[0].unit->holders.all;
  const auto own = static_cast<size_t>(ranks.rank());
  Tensor found;
  for (size_t index = 0; index < round.size(); ++index) {
    const Tensor proposal = whole_proposal(round[index], step_state);
    if (index == own) found = proposal;
  }
  if (own < round.size())
    found = as_matrix_rule(*round[own].rule)->direction(*round[own].segment->parameter, found, compute_);
  for (size_t index = 0; index < round.size(); ++index) {
    const Range& range = round[index];
    const FlatUnit& unit = *range.unit;
    const Parameter& parameter = *range.segment->parameter;
    const Tensor whole = index == own ? std::exchange(found, {})
                                      : Tensor::zeros(parameter.shape(), DType::fp32, unit.masters.device());
    if (ranks.size() > 1) ranks.all_reduce_sum(whole);
    const Tensor direction = unit.overlap_of(ParameterStorage::of(parameter).own_part(whole), *range.segment);
    const Tensor working =
        unit.separate_rounded().defined() ? unit.part_of(unit.rounded, *range.segment) : Tensor();
    unit.masters_of(*range.segment).change([&](const Tensor& masters) {
      kernels::descend({masters, keeps_zeros ? masked_like(masters, direction) : direction, working,
                        range.weight_decay, range.lr_scale},
                       step_state);
    });
  }
}

}  // namespace mantissa
