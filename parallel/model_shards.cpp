#include "parallel/model_shards.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "autograd/frozen_storage.h"
#include "autograd/parameter.h"
#include "autograd/parameter_storage.h"
#include "core/check.h"
#include "core/communicator.h"
#include "kernels/elementwise.h"
#include "kernels/layout.h"
#include "kernels/reduce.h"
#include "models/language_model.h"
#include "optim/part.h"

namespace mantissa {
namespace {

// All-gathers the ranks' parts into the whole parameter. All of `ranks` must call it.
Tensor join_parts(const Parameter& parameter, const Tensor& own, const Communicator& ranks) {
  const int axis = parameter.split()->axis();
  int64_t longest = 0;
  for (int rank = 0; rank < ranks.size(); ++rank)
    longest = std::max(longest, local_shape(parameter, rank, ranks.size()).elements());
  const Tensor parts = Tensor::empty({longest * ranks.size()}, DType::fp32, own.device());
  leading(ranks.own_slice(parts), own.shape()).copy_from(own);
  ranks.all_gather(parts);
  Tensor whole = Tensor::empty(parameter.shape(), DType::fp32, own.device());
  const int64_t inner = whole.shape().product(axis + 1, whole.shape().rank());
  for (int rank = 0; rank < ranks.size(); ++rank) {
    const Tensor part =
        leading(parts.slice(longest * rank, longest), local_shape(parameter, rank, ranks.size()));
    for (int64_t done = 0; const Part::Span& span : Part::of(parameter, rank, ranks.size()).spans) {
      kernels::copy_along(axis, span.count / inner, part, done, whole, span.first / inner);
      done += span.count / inner;
    }
  }
  return whole;
}

Tensor cut_part(const Parameter& parameter, const Tensor& whole, const Communicator& ranks) {
  const int axis = parameter.split()->axis();
  const int64_t inner = whole.shape().product(axis + 1, whole.shape().rank());
  Tensor own = Tensor::empty(local_shape(parameter, ranks.rank(), ranks.size()), DType::fp32, whole.device());
  for (int64_t done = 0; const Part::Span& span : Part::of(parameter, ranks.rank(), ranks.size()).spans) {
    kernels::copy_along(axis, span.count / inner, whole, span.first / inner, own, done);
    done += span.count / inner;
  }
  return own;
}

const Parameter* tied_embedding(const Module& model) {
  const auto* language_model = dynamic_cast<const LanguageModel*>(&model);
  if (language_model == nullptr || !language_model->config().is_tied()) return nullptr;
  const auto head = std::ranges::find_if(model.parameters(), &Parameter::is_head);
  return head != model.parameters().end() ? *head : nullptr;
}

}  // namespace

class ModelShards::ShardedStorage final : public ParameterStorage, NonCopyable {
 public:
  ShardedStorage(std::shared_ptr<ModelShards> shards, size_t index, const FlatUnit::Segment& segment)
      : shards_(std::move(shards)), index_(index), unit_(shards_->units[index]), segment_(segment) {
    ++shards_->storages_;
  }
  ~ShardedStorage() override { --shards_->storages_; }

  Tensor value(DType dtype) override {
    return kernels::converted(within(shards_->weights.whole(index_, dtype)), dtype);
  }
  QuantizedTensor codes() override { return shards_->weights.codes(index_); }

  Tensor gradient() override {
    require(!is_sliced() || shards_->weights.in_pass(), "{} is sharded, so no rank has its whole gradient",
            segment_.parameter->name());
    return within(shards_->gradients.whole(index_));
  }

  GradientTarget gradient_for_product(const Shape& shape) override {
    // The first GEMM may overwrite the gradient instead of accumulating. A one-row GEMM is excluded, because
    // without accumulation it may use generation's kernel, which sums in a different order.
    const bool is_first = shape[0] > 1 && unit_.segments.size() == 1 && shards_->weights.in_pass() &&
                          shards_->gradients.open_unwritten(index_, shape.elements());
    return {leading(gradient(), shape), !is_first};
  }

  Tensor gathered() override {
    Tensor masters = unit_.masters.values();
    if (is_sliced()) {
      require(!shards_->weights.in_pass(),
              "in a loss function, use the value of {}; it is gathered as needed",
              segment_.parameter->name());
      const Tensor own = std::exchange(masters, Tensor::empty({unit_.length}, DType::fp32, masters.device()));
      shards_->mesh.group(MeshAxis::shard).own_slice(masters).copy_from(own);
      shards_->mesh.group(MeshAxis::shard).all_gather(masters);
    }
    return joined(leading(within(masters), segment_.shape));
  }

  Tensor joined(const Tensor& part) const override {
    return unit_.is_split ? join_parts(*segment_.parameter, part, *split_over()) : part;
  }
  Tensor own_part(const Tensor& whole) const override {
    return unit_.is_split ? cut_part(*segment_.parameter, whole, *split_over()) : whole;
  }

  void assign(const Initializer& values, const RandomStream& stream) override {
    shards_->weights.settle();
    unit_.masters_of(segment_).change([&](const Tensor& masters) {
      unit_.fill(masters, segment_, values, stream);
      if (unit_.separate_rounded().defined() && masters.elements() > 0)
        kernels::convert(masters, unit_.part_of(unit_.rounded, segment_));
    });
    if (!moving_in) shards_->weights.refresh(index_);
  }

  int64_t spare_rows() const override { return segment_.spare_rows; }
  bool is_spread() const override { return is_sliced() || unit_.is_split; }
  bool is_gathered_per_use() const override { return !unit_.kept.defined(); }
  const Communicator* split_over() const override {
    return unit_.is_split ? &shards_->mesh.group(MeshAxis::tensor) : nullptr;
  }

  // While this is set, `assign` skips its all-gather, because `of` refreshes each unit once at the end.
  bool moving_in = true;

 private:
  bool is_sliced() const { return shards_->mesh.group(MeshAxis::shard).size() > 1; }
  Tensor within(const Tensor& whole) const { return whole.slice(segment_.first, segment_.length); }

  std::shared_ptr<ModelShards> shards_;
  size_t index_;
  const FlatUnit& unit_;
  const FlatUnit::Segment& segment_;
};

// Storage for a frozen parameter. Each rank holds its whole tensor-parallel part, except that matrices are
// sharded under `Shard::full`.
class ModelShards::Frozen final : public FrozenStorage {
 public:
  Frozen(std::shared_ptr<ModelShards> shards, const Parameter& parameter, const Layout& layout, DType compute,
         Device device)
      : FrozenStorage(local_shape(parameter, shards->mesh.group(MeshAxis::tensor).rank(),
                                  shards->mesh.group(MeshAxis::tensor).size()),
                      device, compute),
        shards_(std::move(shards)),
        parameter_(parameter),
        is_split_(parameter.split() && shards_->mesh.group(MeshAxis::tensor).size() > 1),
        is_sliced_(layout.shard == Shard::full && shards_->mesh.group(MeshAxis::shard).size() > 1 &&
                   parameter.shape().rank() >= 2) {}

  bool is_spread() const override { return is_split_ || is_sliced_; }
  bool is_gathered_per_use() const override { return is_sliced_; }
  const Communicator* split_over() const override {
    return is_split_ ? &shards_->mesh.group(MeshAxis::tensor) : nullptr;
  }
  Tensor joined(const Tensor& part) const override {
    return is_split_ ? join_parts(parameter_, part, *split_over()) : part;
  }
  Tensor own_part(const Tensor& whole) const override {
    return is_split_ ? cut_part(parameter_, whole, *split_over()) : whole;
  }

 private:
  void store(const Tensor& bulk) override {
    if (!is_sliced_) return FrozenStorage::store(bulk);
    index_ = shards_->weights.add_frozen(bulk);
    elements_ = bulk.elements();
  }

  Tensor fetch() override {
    return is_sliced_ ? shards_->weights.frozen(index_).slice(0, elements_) : FrozenStorage::fetch();
  }

  std::shared_ptr<ModelShards> shards_;
  const Parameter& parameter_;
  bool is_split_, is_sliced_;
  size_t index_ = 0;
  int64_t elements_ = 0;
};

std::shared_ptr<ModelShards> ModelShards::of(Module& model, const World& world, const Layout& layout,
                                             DType compute, uint64_t seed, Device device,
                                             OptimizerState state) {
  auto shards = std::make_shared<ModelShards>(model, world, layout, compute, device, state);
  for (size_t unit = 0; unit < shards->units.size(); ++unit) {
    for (const FlatUnit::Segment& segment : shards->units[unit].segments) {
      const auto storage = std::make_shared<ShardedStorage>(shards, unit, segment);
      ParameterStorage::move_in(*segment.parameter, storage, segment.shape, seed);
      storage->moving_in = false;
      shards->unit_of_[segment.parameter] = unit;
    }
  }
  for (Parameter* parameter : model.parameters()) {
    if (parameter->is_frozen())
      FrozenStorage::move_in(*parameter,
                             std::make_shared<Frozen>(shards, *parameter, layout, compute, device), seed);
  }
  for (size_t unit = 0; unit < shards->units.size(); ++unit) shards->weights.refresh(unit);
  return shards;
}

ModelShards::ModelShards(Module& model, const World& world, const Layout& layout, DType compute,
                         Device device, OptimizerState state)
    : mesh(world, layout, device),
      units(cut_into_units(
          model.parameters(),
          {compute, device, mesh.group(MeshAxis::shard).rank(), mesh.group(MeshAxis::shard).size(),
           mesh.group(MeshAxis::tensor).rank(), mesh.group(MeshAxis::tensor).size(),
           layout.shard < Shard::full || mesh.group(MeshAxis::shard).size() == 1,
           WeightGathers::keeps_tied_on(device) ? tied_embedding(model) : nullptr,
           state == OptimizerState::lean && compute != DType::fp32})),
      collectives(mesh.group(MeshAxis::shard),
                  [this](Request request) {
                    request.kind == Request::Kind::sum ? gradients.serve(request.unit)
                                                       : weights.serve(request);
                  }),
      weights(units, mesh.group(MeshAxis::shard), collectives, layout.recompute, device),
      gradients(units, mesh, collectives, layout, device) {}

bool ModelShards::holds_parameters() const { return storages_ == unit_of_.size(); }

void ModelShards::gradient_is_complete(const Parameter& parameter, bool last_pass) {
  const auto place = unit_of_.find(&parameter);
  // A parameter that is not found belongs to another model.
  if (place != unit_of_.end()) gradients.complete(place->second, last_pass);
}

void ModelShards::add_gradient_squares(const Tensor& total) const {
  for (const FlatUnit& unit : units) {
    if (!mesh.counts(placement_of(unit))) continue;
    kernels::binary(kernels::Binary::add, total, kernels::sum_of_squares(unit.gradients), total);
  }
}

void ModelShards::round_and_refresh(size_t unit) {
  if (units[unit].separate_rounded().defined())
    kernels::convert(units[unit].masters.values(), units[unit].rounded);
  weights.refresh(unit);
}

void require_layout_fits(const Layout& layout, int ranks, const Module& model) {
  int64_t heads = 0;
  bool splits = false;
  for (const Parameter* parameter : model.parameters()) {
    if (!parameter->split()) continue;
    splits = true;
    heads = std::gcd(heads, parameter->split()->heads);
  }
  layout.validate(ranks, heads);
  require(splits || layout.tensor_parallel == 1,
          "`tensor_parallel` {} finds nothing to cut; give some linear layers a Split",
          layout.tensor_parallel);
}

}  // namespace mantissa
