#pragma once

#include <functional>
#include <set>
#include <string>
#include <vector>

#include "autograd/var.h"
#include "core/philox.h"
#include "core/pinned.h"

namespace mantissa {

// Fills the flat FP32 tensor `part`, which is on the CPU, with a parameter's starting values from element
// `noise.first` on.
using Initializer = std::function<void(const Tensor& part, const Noise& noise)>;

Initializer normal(float deviation);
Initializer constant(float value);
Initializer copy_of(Tensor values);

class Parameter;

// A node in the tree of names, which knows every parameter below it. Derive from `Module`, not from this.
class ParameterOwner : Pinned {
 public:
  // From the root, with dots between: "blocks.0.mlp". The root's is empty.
  const std::string& name() const { return name_; }
  // In the order of their declaration.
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

// A trained tensor. Declaring one allocates nothing: it has values once an `Engine` has taken its module,
// or after `Module::initialize`.
class Parameter : Pinned {
 public:
  // Which of a precision's recipes multiplies a matrix: the low-precision one, or the fallback.
  enum class Coverage : uint8_t { fallback, recipe };

  Parameter(ParameterOwner* owner, std::string_view name, const Shape& shape, Initializer initializer,
            Coverage coverage = Coverage::fallback);

  const std::string& name() const { return name_; }
  const Shape& shape() const { return shape_; }
  Coverage coverage() const { return coverage_; }

  bool has_value() const { return master_.defined(); }
  // The FP32 master. Change it only with `assign`, which keeps the rounded copy in step.
  const Tensor& value() const;
  // The master rounded to `dtype`.
  Tensor value_as(DType dtype) const;
  // Replaces the values, or the starting values if there are none yet.
  void assign(const Initializer& values, uint64_t seed = 1);

  // The FP32 sum of the gradients so far. Inside an `Engine` it bears the loss scale.
  const Tensor& gradient();

  // For use in any op.
  operator Var();

 private:
  friend class FlatParameters;
  friend class LayerPlan;
  friend class Module;

  // Writes the values, or else the starting values, to `master`, and lives there from then on.
  void move_to(const Tensor& master, const Tensor& rounded, uint64_t seed);
  void fill_from(const Initializer& values, uint64_t seed) const;

  std::string name_;
  Shape shape_;
  Initializer initializer_;
  Coverage coverage_;
  Tensor master_;
  Tensor rounded_;
  Tensor gradient_;
  bool gradient_in_flight_ = false;  // being summed over the ranks
  // The value in the compute dtype and the gradient, each with rows of zeros after it, if it has such rows.
  struct {
    Tensor value, gradient;
  } padded_;
};

}  // namespace mantissa
