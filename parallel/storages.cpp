#include "parallel/storages.h"

#include <algorithm>
#include <utility>

#include "autograd/frozen_storage.h"
#include "core/check.h"
#include "kernels/elementwise.h"
#include "kernels/layout.h"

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

const Communicator* ranks_that_split(const ModelShards& shards, const Parameter& parameter) {
  return is_split(parameter, shards.mesh.layout.splits_stream()) ? shards.mesh.others_along(MeshAxis::tensor)
                                                                 : nullptr;
}

Shape own_shape(const ModelShards& shards, const Parameter& parameter) {
  const Communicator* ranks = ranks_that_split(shards, parameter);
  return ranks != nullptr ? local_shape(parameter, ranks->rank(), ranks->size()) : parameter.shape();
}

// What every storage in an engine knows of the ranks.
template <class Base>
class InEngine : public Base {
 public:
  template <class... Arguments>
  InEngine(std::shared_ptr<ModelShards> shards, const Parameter& parameter, const Arguments&... arguments)
      : Base(arguments...),
        shards_(std::move(shards)),
        parameter_(parameter),
        parts_(ranks_that_split(*shards_, parameter)) {}

  const Communicator* split_over() const override { return parts_; }
  Tensor joined(const Tensor& part) const override {
    return parts_ != nullptr ? join_parts(parameter_, part, *parts_) : part;
  }
  Tensor own_part(const Tensor& whole) const override {
    return parts_ != nullptr ? cut_part(parameter_, whole, *parts_) : whole;
  }

  bool is_absent_somewhere() const override {
    return shards_->mesh.layout.pipeline_parallel > 1 ||
           (parameter_.is_in_expert() && expert_ranks() != nullptr);
  }
  bool is_spread() const override { return is_sliced() || parts_ != nullptr || is_absent_somewhere(); }
  const Communicator* expert_ranks() const override { return shards_->mesh.others_along(MeshAxis::expert); }

  PassRanks pass_ranks() const override {
    if (!shards_->weights.in_pass()) return {};
    const Mesh& mesh = shards_->mesh;
    return {mesh.others_along(MeshAxis::context),
            mesh.layout.splits_stream() ? &mesh.group(MeshAxis::tensor) : nullptr,
            mesh.layout.runs_in_lockstep()};
  }

 protected:
  virtual bool is_sliced() const { return false; }

  Tensor from_holders(FunctionRef<Tensor()> gather) const {
    require(!(is_sliced() || is_absent_somewhere()) || !shards_->weights.in_pass(),
            "in a loss function, use the value of {}; it is gathered as needed", parameter_.name());
    return shards_->from_holders(parameter_, gather);
  }

  std::shared_ptr<ModelShards> shards_;
  const Parameter& parameter_;

 private:
  const Communicator* parts_;
};

class Frozen final : public InEngine<FrozenStorage> {
 public:
  Frozen(const std::shared_ptr<ModelShards>& shards, const Parameter& parameter, DType compute)
      : InEngine(shards, parameter, own_shape(*shards, parameter), shards->device, compute),
        slices_(*shards->holders_of(parameter).shards) {}

  bool is_gathered_per_use() const override { return is_sliced(); }
  // Ranks that lack the parameter could not remake it, and all must take the same way.
  bool is_remade() const override { return FrozenStorage::is_remade() && !is_absent_somewhere(); }
  Tensor gathered() override {
    return is_absent_somewhere() ? from_holders([this] { return FrozenStorage::gathered(); })
                                 : FrozenStorage::gathered();
  }

 private:
  bool is_sliced() const override {
    return shards_->mesh.layout.shard == Shard::full && slices_.size() > 1 && parameter_.shape().rank() >= 2;
  }

  void store(const Tensor& bulk) override {
    if (!is_sliced()) return FrozenStorage::store(bulk);
    index_ = shards_->weights.add_frozen(bulk, slices_);
    elements_ = bulk.elements();
  }

  Tensor fetch() override {
    return is_sliced() ? shards_->weights.frozen(index_).slice(0, elements_) : FrozenStorage::fetch();
  }

  const Communicator& slices_;
  size_t index_ = 0;
  int64_t elements_ = 0;
};

class Elsewhere final : public InEngine<ParameterStorage> {
 public:
  using InEngine::InEngine;

  Tensor value(DType /*dtype*/) override { refuse(); }
  Tensor gradient() override { refuse(); }
  Tensor gathered() override {
    return from_holders([this]() -> Tensor { refuse(); });
  }
  void assign(const Initializer& /*values*/, const RandomStream& /*stream*/) override {}
  bool is_here() const override { return false; }

 private:
  [[noreturn]] void refuse() const {
    fail(
        "{} is on other ranks. Only the layers that list it in pipeline_layers() can use it, and only in a "
        "loss "
        "function; all ranks together can call its gathered()",
        parameter_.name());
  }
};

}  // namespace

class ShardedStorage final : public InEngine<ParameterStorage>, NonCopyable {
 public:
  ShardedStorage(const std::shared_ptr<ModelShards>& shards, size_t index, const FlatUnit::Segment& segment)
      : InEngine(shards, *segment.parameter), index_(index), unit_(shards_->units[index]), segment_(segment) {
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
    return from_holders([this] {
      Tensor masters = unit_.masters.values();
      if (is_sliced()) {
        const Tensor own =
            std::exchange(masters, Tensor::empty({unit_.length}, DType::fp32, masters.device()));
        unit_.holders.shards->own_slice(masters).copy_from(own);
        unit_.holders.shards->all_gather(masters);
      }
      return joined(leading(within(masters), segment_.shape));
    });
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
  bool is_gathered_per_use() const override { return !unit_.kept.defined(); }

  // While this is set, `assign` skips its all-gather, because each unit is refreshed once at the end.
  bool moving_in = true;

 private:
  bool is_sliced() const override { return unit_.holders.shards->size() > 1; }
  Tensor within(const Tensor& whole) const { return whole.slice(segment_.first, segment_.length); }

  size_t index_;
  const FlatUnit& unit_;
  const FlatUnit::Segment& segment_;
};

void move_into_unit(const std::shared_ptr<ModelShards>& shards, size_t unit, const FlatUnit::Segment& segment,
                    uint64_t seed) {
  const auto storage = std::make_shared<ShardedStorage>(shards, unit, segment);
  ParameterStorage::move_in(*segment.parameter, storage, segment.shape, seed);
  storage->moving_in = false;
}

void move_into_frozen(const std::shared_ptr<ModelShards>& shards, Parameter& parameter, DType compute,
                      uint64_t seed) {
  FrozenStorage::move_in(parameter, std::make_shared<Frozen>(shards, parameter, compute), seed);
}

void move_elsewhere(const std::shared_ptr<ModelShards>& shards, Parameter& parameter, uint64_t seed) {
  ParameterStorage::move_in(parameter, std::make_shared<Elsewhere>(shards, parameter),
                            own_shape(*shards, parameter), seed);
}

}  // namespace mantissa
