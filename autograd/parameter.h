#pragma once

#include <functional>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include <memory>
#include "autograd/var.h"
#include "core/non_copyable.h"
#include "core/quant_spec.h"

namespace mantissa {

struct Noise;
// Fills `part`, a flat FP32 tensor on the CPU, with a range of a parameter's starting values. The range
// begins at the flat index `noise.first`. To start from a tensor of your own, use `copy_of`.
using Initializer = std::function<void(const Tensor& part, const Noise& noise)>;

Initializer normal(float deviation);
Initializer constant(float value);
Initializer copy_of(Tensor values);

class FixedGrid;
class Parameter;
class ParameterStorage;
struct PackedWeight;

// How tensor parallelism splits a linear layer. A split along the outputs (column parallel) gives each rank
// some of the features. Those features may pass through ops that do not mix them, and must end in a layer
// with a matching split along its inputs (row parallel).
struct Split {
  enum class Along : uint8_t { outputs, inputs };

  Along along = Along::outputs;
  // The number of heads in each section. Every rank gets the same number of whole heads. With 0, a section
  // may be split anywhere.
  int64_t heads = 0;
  // The sizes of fused parts, such as queries, keys and values, each of which is split separately. By default
  // the whole axis is one section.
  std::vector<int64_t> sections{};
  // The outputs are a vocabulary, which only `sequence_parallel` splits.
  bool of_vocabulary = false;

  int axis() const { return along == Along::outputs ? 0 : 1; }
};

// A parameter's place in a mixture of experts: in expert `index` of `count`, or else in their router.
struct ExpertRole {
  int64_t count;
  std::optional<int64_t> index{};
};

// A node in a model's tree of names, which lists every parameter below it. Derive from `Module`, not from
// this class.
class ParameterOwner : NonCopyable {
 public:
  // The dotted path from the root, such as "blocks.0.mlp". The root's name is empty.
  const std::string& name() const { return name_; }
  // All parameters below this node, in the order of their declaration.
  const std::vector<Parameter*>& parameters() const { return parameters_; }

 protected:
  ParameterOwner() = default;
  ParameterOwner(ParameterOwner* parent, std::string_view name);
  ~ParameterOwner() = default;

 private:
  friend class Parameter;

  std::string claim_name(std::string_view child);

  ParameterOwner* parent_ = nullptr;
  std::string name_;
  std::set<std::string> children_;
  std::vector<Parameter*> parameters_;
};

// A trainable tensor. Declaring one allocates nothing: it gets its values when its module is given to an
// `Engine`, or from `Module::initialize`.
class Parameter : NonCopyable {
 public:
  // Whether a matrix's GEMMs use the precision's low-precision `recipe` or its `fallback` format.
  enum class Coverage : uint8_t { fallback, recipe };

  Parameter(ParameterOwner* owner, std::string_view name, const Shape& shape, Initializer initializer,
            Coverage coverage = Coverage::fallback, std::optional<Split> split = {});

  const std::string& name() const { return name_; }
  const Shape& shape() const { return shape_; }
  Coverage coverage() const { return coverage_; }
  const std::optional<Split>& split() const { return split_; }
  // The shape of the part that this rank computes with, and so of `value` and `gradient`. Only tensor
  // parallelism makes it smaller than `shape`.
  const Shape& local_shape() const { return local_shape_; }

  bool has_value() const { return storage_ != nullptr; }
  // The FP32 master weights. Change them only with `assign`, which also updates the rounded copy. If the
  // parameter is sharded, this works only inside a loss function.
  Tensor value() const { return value_as(DType::fp32); }
  // The master weights, rounded to `dtype`.
  Tensor value_as(DType dtype) const;
  // The whole FP32 master weights, in any layout. If the parameter is sharded or split, all ranks must call
  // this together, and the same holds for `assign`.
  Tensor gathered() const;
  // Replaces the values, or the starting values if there are none yet.
  void assign(const Initializer& values, uint64_t seed = 1);

  // Excludes the parameter from training, so it gets no master weights, gradient or moments. A linear layer's
  // weight may also be quantised to `format`, and then stays packed in memory. Call this before making the
  // `Engine`.
  void freeze(const std::optional<QuantSpec>& format = {});
  bool is_frozen() const { return frozen_; }
  bool is_packed() const { return packed_format_ || packed_source_; }

  // Marks the parameter as a language model's head, which a precision with `quantized_head` quantises like
  // the linear layers. Call this before making the `Engine`.
  void mark_as_head() { head_ = true; }
  bool is_head() const { return head_; }
  const std::optional<ExpertRole>& expert_role() const { return expert_role_; }
  bool is_in_expert() const { return expert_role_ && expert_role_->index; }
  bool is_router() const { return expert_role_ && !expert_role_->index; }

  // The FP32 gradient accumulated so far, undefined if the parameter is frozen. Inside an `Engine` it is
  // multiplied by the loss scale.
  Tensor gradient();

  // Lets any op take the parameter as an input.
  operator Var();

 private:
  friend class ParameterStorage;
  friend class FrozenStorage;

  std::string name_;
  Shape shape_, local_shape_;
  Initializer initializer_;
  Coverage coverage_;
  std::optional<Split> split_;
  bool frozen_ = false;
  bool head_ = false;
  std::optional<ExpertRole> expert_role_;
  std::optional<QuantSpec> packed_format_;
  std::function<PackedWeight()> packed_source_;  // if set, used instead of the initializer
  std::shared_ptr<const FixedGrid> grid_;
  std::shared_ptr<ParameterStorage> storage_;
};

}  // namespace mantissa
