#pragma once

#include "autograd/parameter.h"
#include "core/communicator.h"
#include "core/philox.h"
#include "core/quantized_tensor.h"
#include "precision/packed_weight.h"

namespace mantissa {

// Where a GEMM writes a weight's gradient. If `adds` is false, the GEMM must overwrite every element instead
// of accumulating.
struct GradientTarget {
  Tensor values;
  bool adds = true;
};

// How the ranks share the pass that is running. A group is null if it is this rank alone.
struct PassRanks {
  const Communicator* context = nullptr;
  const Communicator* sequence = nullptr;  // the tensor-parallel ranks, if they also split the tokens
  bool in_lockstep = false;                // as `Layout::runs_in_lockstep` says
};

// Holds a parameter's values and gradient, either in tensors of its own or sharded over an engine's ranks.
// Ops fetch them just before use and keep no reference, so a model needs no changes to be sharded.
class ParameterStorage {
 public:
  virtual ~ParameterStorage() = default;

  // Throws if the parameter has no storage yet.
  static ParameterStorage& of(const Parameter& parameter);
  // Makes `storage` the parameter's storage, and fills it with the current values, or else the starting
  // values.
  static void move_in(Parameter& parameter, std::shared_ptr<ParameterStorage> storage,
                      const Shape& local_shape, uint64_t seed);

  // The parameter's current or starting values, dequantised if it is packed. It then counts as packed no
  // longer, so that `assign` can give it a changed copy.
  static Initializer take_values(Parameter& parameter);
  // Gives `to` the starting values of `from`, packed or not, and its grid.
  static void pass_on(Parameter& from, Parameter& to);
  // The weight that a parameter without values will be packed as. It is null unless a packed folder gives it.
  static const std::function<PackedWeight()>& packed_source(const Parameter& parameter) {
    return parameter.packed_source_;
  }
  // For a parameter whose values another framework keeps, and which that framework may freeze and thaw.
  static void lend(Parameter& parameter, std::shared_ptr<ParameterStorage> storage, bool frozen) {
    parameter.storage_ = std::move(storage);
    parameter.frozen_ = frozen;
  }
  // Frees the values of a parameter that will not be used again.
  static void release(Parameter& parameter) { parameter.storage_ = nullptr; }

  // The grid that quantisation-aware training keeps for a linear layer's weight, or null.
  static const std::shared_ptr<const FixedGrid>& grid(const Parameter& parameter) { return parameter.grid_; }
  static void set_grid(Parameter& parameter, std::shared_ptr<const FixedGrid> grid) {
    parameter.grid_ = std::move(grid);
  }

  static void set_expert_role(Parameter& parameter, const std::optional<ExpertRole>& role) {
    parameter.expert_role_ = role;
  }

  // These two return flat tensors: this rank's part of the parameter, followed by any zero padding.
  virtual Tensor value(DType dtype) = 0;
  virtual Tensor gradient() = 0;
  virtual Tensor gathered() = 0;
  virtual void assign(const Initializer& values, const RandomStream& stream) = 0;

  // The front of `gradient`, as a GEMM's output. The first GEMM may be told to overwrite it, which saves
  // zeroing it.
  virtual GradientTarget gradient_for_product(const Shape& shape);

  // How many extra rows of a matrix the zero padding can supply.
  virtual int64_t spare_rows() const { return 0; }
  // Whether the parameter is sharded or split, so that this rank lacks some of it.
  virtual bool is_spread() const { return false; }
  // Whether the value is all-gathered for each use, in which case nothing derived from it may be cached.
  virtual bool is_gathered_per_use() const { return false; }
  // The weight as its linear layer quantises it, if it is all-gathered in that form; otherwise undefined.
  virtual QuantizedTensor codes() { return {}; }
  // A frozen linear layer's weight, if it is held packed.
  virtual std::optional<PackedWeight> packed() { return {}; }
  // `is_remade` says whether `gathered` would run the initializer again. If so, `remade` returns one chunk of
  // those values, flat and on the CPU, starting at element `first`.
  virtual bool is_remade() const { return false; }
  virtual Tensor remade(int64_t /*first*/) const { return {}; }
  // `joined` all-gathers the tensor-parallel ranks' FP32 parts of a split parameter into the whole.
  // `own_part` cuts this rank's part out of the whole.
  virtual Tensor joined(const Tensor& part) const { return part; }
  virtual Tensor own_part(const Tensor& whole) const { return whole; }
  // The tensor-parallel group that the parameter is split over, or null if it is not split.
  virtual const Communicator* split_over() const { return nullptr; }
  // Whether this rank has any of the parameter, and whether some ranks have none.
  virtual bool is_here() const { return true; }
  virtual bool is_absent_somewhere() const { return false; }
  // The ranks that share the model's experts, or null.
  virtual const Communicator* expert_ranks() const { return nullptr; }
  // Outside an engine's passes, the ranks share nothing.
  virtual PassRanks pass_ranks() const { return {}; }

  // For a table that is split by vocabulary: each id's row on this rank, or −1. It is made on first use.
  Tensor rows_of_ids;
};

// Whether this rank lacks a part of any of these parameters, because they are sharded or split.
bool any_is_spread(const std::vector<Parameter*>& parameters);

inline Tensor leading(const Tensor& flat, const Shape& shape) {
  return flat.slice(0, shape.elements()).reshape(shape);
}

// An initializer for values that can only be made all at once, as an FP32 tensor on the CPU. It keeps that
// tensor from one range to the next, until it has given the last element.
Initializer made_whole(std::function<Tensor(const RandomStream&)> make);

// Initializers run on the CPU, so that every device starts from the same bits.
void initialize(const Tensor& flat, const Initializer& values, const Noise& noise);

}  // namespace mantissa
