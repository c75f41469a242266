#include "parallel/model_shards.h"

#include <algorithm>
#include <map>
#include <numeric>
#include <utility>

#include "autograd/parameter_storage.h"
#include "core/check.h"
#include "kernels/elementwise.h"
#include "kernels/reduce.h"
#include "models/language_model.h"
#include "parallel/storages.h"

namespace mantissa {
namespace {

const Parameter* tied_embedding(const Module& model) {
  const auto* language_model = dynamic_cast<const LanguageModel*>(&model);
  if (language_model == nullptr || !language_model->config().is_tied()) return nullptr;
  const auto head = std::ranges::find_if(model.parameters(), &Parameter::is_head);
  return head != model.parameters().end() ? *head : nullptr;
}

// Ranks in lockstep all want the same collectives, and so need not agree on them.
const Communicator& negotiating_ranks(const Mesh& mesh) {
  static const std::shared_ptr<const Communicator> kAlone = lone_rank();
  return mesh.layout.runs_in_lockstep() ? *kAlone : mesh.group(MeshAxis::shard);
}

}  // namespace

std::shared_ptr<ModelShards> ModelShards::of(Module& model, const World& world, const Layout& layout,
                                             DType compute, uint64_t seed, Device device,
                                             OptimizerState state) {
  auto shards = std::make_shared<ModelShards>(model, world, layout, compute, device, state);
  std::unordered_map<const Parameter*, const FlatUnit::Segment*> segments;
  for (size_t unit = 0; unit < shards->units.size(); ++unit) {
    for (const FlatUnit::Segment& segment : shards->units[unit].segments) {
      shards->unit_of_[segment.parameter] = unit;
      segments[segment.parameter] = &segment;
    }
  }
  for (Parameter* parameter : model.parameters()) {
    if (!shards->holds(*parameter)) {
      move_elsewhere(shards, *parameter, seed);
    } else if (parameter->is_frozen()) {
      move_into_frozen(shards, *parameter, compute, seed);
    } else {
      move_into_unit(shards, shards->unit_of_[parameter], *segments[parameter], seed);
    }
  }
  for (size_t unit = 0; unit < shards->units.size(); ++unit) shards->weights.refresh(unit);
  return shards;
}

ModelShards::ModelShards(Module& model, const World& world, const Layout& layout, DType compute,
                         Device device, OptimizerState state)
    : device(device),
      mesh(world, layout, device),
      stages(model, layout),
      units(units_of(model, compute, state)),
      collectives(negotiating_ranks(mesh),
                  [this](Request request) {
                    request.kind == Request::Kind::sum ? gradients.serve(request.unit)
                                                       : weights.serve(request);
                  }),
      weights(units, collectives, layout.recompute, device),
      gradients(units, mesh, collectives, device) {}

std::optional<int> ModelShards::expert_rank_of(const Parameter& parameter) const {
  if (!parameter.is_in_expert()) return {};
  const auto [count, index] = *parameter.expert_role();
  return static_cast<int>(*index * mesh.layout.expert_parallel / count);
}

bool ModelShards::holds(const Parameter& parameter) const {
  const int expert_rank = mesh.group(MeshAxis::expert).rank();
  return expert_rank_of(parameter).value_or(expert_rank) == expert_rank &&
         std::ranges::count(stages.ranks_of(parameter), mesh.group(MeshAxis::pipeline).rank()) > 0;
}

Holders ModelShards::holders_of(const Parameter& parameter) const {
  const bool is_dealt = parameter.is_in_expert() && mesh.layout.expert_parallel > 1;
  Holders holders{
      &mesh.group(is_dealt ? MeshAxis::expert_shard : MeshAxis::shard),
      &mesh.group(is_dealt ? MeshAxis::expert_replica : MeshAxis::replica), &mesh.group(MeshAxis::tensor),
      &mesh.group(is_dealt ? MeshAxis::expert_holders : MeshAxis::stage),
      mesh.layout.splits_stream() || (parameter.is_in_expert() && mesh.layout.tensor_parallel > 1)};
  if (std::vector<int> ranks = stages.ranks_of(parameter); ranks.size() > 1) {
    holders.is_later_twin = ranks[0] != mesh.group(MeshAxis::pipeline).rank();
    holders.twins = std::move(ranks);
  }
  return holders;
}

Tensor ModelShards::from_holders(const Parameter& parameter, FunctionRef<Tensor()> gather) const {
  const Communicator &pipeline = mesh.group(MeshAxis::pipeline), &experts = mesh.group(MeshAxis::expert);
  const int first = stages.ranks_of(parameter)[0];
  const bool gathers = holds(parameter) && pipeline.rank() == first;
  Tensor whole = gathers ? gather() : Tensor::empty(parameter.shape(), DType::fp32, device);
  if (const std::optional<int> root = expert_rank_of(parameter); root && pipeline.rank() == first)
    experts.broadcast(whole, *root);
  pipeline.broadcast(whole, first);
  return whole;
}

std::vector<FlatUnit> ModelShards::units_of(const Module& model, DType compute, OptimizerState state) const {
  require(!model.parameters().empty(), "the model has no parameters; declare each with 'this' as its owner");
  // Parameters can share a unit if they have the same holders. Twins must slice theirs alike, so each has its
  // own.
  constexpr int64_t kUsual = -2, kExperts = -1;
  const bool experts_differ = mesh.layout.expert_parallel > 1 || mesh.layout.tensor_parallel > 1;
  std::map<int64_t, std::vector<Parameter*>> kinds;
  std::unordered_map<const Parameter*, int64_t> places;
  for (Parameter* parameter : model.parameters()) {
    const int64_t place = std::ssize(places);
    places[parameter] = place;
    if (!holds(*parameter)) continue;
    const int64_t kind = parameter->is_in_expert() && experts_differ ? kExperts : kUsual;
    kinds[stages.ranks_of(*parameter).size() > 1 ? place : kind].push_back(parameter);
  }
  std::vector<FlatUnit> all;
  for (const auto& [kind, parameters] : kinds) {
    const Holders holders = holders_of(*parameters[0]);
    std::ranges::move(
        cut_into_units(parameters, {compute, device, holders, mesh.layout.splits_stream(),
                                    mesh.layout.shard < Shard::full || holders.shards->size() == 1,
                                    WeightGathers::keeps_tied_on(device) ? tied_embedding(model) : nullptr,
                                    state == OptimizerState::lean && compute != DType::fp32}),
        std::back_inserter(all));
  }
  std::ranges::stable_sort(
      all, {}, [&](const FlatUnit& unit) { return unit.is_small ? -1 : places[unit.segments[0].parameter]; });
  return all;
}

bool ModelShards::holds_parameters() const { return storages_ == unit_of_.size(); }

void ModelShards::gradient_is_complete(const Parameter& parameter, int64_t stage, bool last_pass) {
  const auto place = unit_of_.find(&parameter);
  // A parameter that is not found belongs to another model.
  if (place != unit_of_.end())
    gradients.complete(place->second, last_pass && stages.is_first_reader(parameter, stage));
}

void ModelShards::add_gradient_squares(const Tensor& total) const {
  for (const FlatUnit& unit : units) {
    if (unit.counts())
      kernels::binary(kernels::Binary::add, total, kernels::sum_of_squares(unit.gradients), total);
  }
}

void ModelShards::round_and_refresh(size_t unit) {
  if (units[unit].separate_rounded().defined())
    kernels::convert(units[unit].masters.values(), units[unit].rounded);
  weights.refresh(unit);
}

Layout::Model sizes_of(const TransformerConfig& config) {
  return {config.attention_heads().keys, config.heads, config.layers,
          config.layers_with_experts() > 0 ? config.experts.count : 0};
}

void require_layout_fits(const Layout& layout, int ranks, Module& model) {
  Layout::Model sizes;
  bool splits = false;
  for (const Parameter* parameter : model.parameters()) {
    if (parameter->expert_role()) sizes.experts = std::gcd(sizes.experts, parameter->expert_role()->count);
    if (!is_split(*parameter, layout.splits_stream())) continue;
    splits = true;
    sizes.key_heads = std::gcd(sizes.key_heads, parameter->split()->heads);
  }
  if (const auto* language_model = dynamic_cast<const LanguageModel*>(&model)) {
    sizes = sizes_of(language_model->config());
  } else if (auto* pipelined = dynamic_cast<Pipelined*>(&model)) {
    sizes.layers = std::ssize(pipelined->pipeline_layers());
  }
  layout.validate_for(ranks, sizes);
  require(splits || layout.tensor_parallel == 1,
          "`tensor_parallel` {} finds nothing to cut; give some linear layers a Split",
          layout.tensor_parallel);
  // Every rank checks every stage's parameters, so that all refuse alike.
  for (const Parameter* parameter : model.parameters()) {
    if (!is_split(*parameter, layout.splits_stream()) || layout.tensor_parallel == 1) continue;
    Part::of(*parameter, 0, static_cast<int>(layout.tensor_parallel));
    require(
        !ParameterStorage::packed_source(*parameter),
        "{} is quantised already, so `tensor_parallel` cannot cut it; start from the model before quantising",
        parameter->name());
  }
}

}  // namespace mantissa
