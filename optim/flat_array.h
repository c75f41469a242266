#pragma once

#include <string>

#include "core/function_ref.h"
#include "kernels/lean.h"

namespace mantissa {

// Allocates a flat buffer of zeros. On a CPU all threads fill it, because touching fresh pages takes most of
// the start-up time.
Tensor flat_zeros(int64_t length, DType dtype, Device device);

// A flat array of master weights or of an optimiser's state. It is read and written as FP32, and held either
// as that or in a lean form. Like a `Tensor`, it is a view, and its copies share their memory.
class FlatArray {
 public:
  using Form = kernels::LeanArray::Form;

  FlatArray() = default;
  explicit FlatArray(Tensor fp32) : elements_(fp32.elements()), fp32_(std::move(fp32)) {}
  // These two start at zero, and need whole groups. The `rounded` weights become a part of the array.
  static FlatArray lean_weights(const Tensor& rounded);
  static FlatArray lean_moments(Form form, int64_t elements, Device device);

  bool is_lean() const { return !fp32_.defined(); }
  int64_t elements() const { return elements_; }
  Device device() const { return (is_lean() ? lean_.codes : fp32_).device(); }
  // A lean slice must start on a group. It may end inside one only where zero padding follows.
  FlatArray slice(int64_t first, int64_t count) const;

  // The array itself, or a decoded copy of a lean one.
  Tensor values() const;
  // Makes `values` the array's. That costs nothing if they are the array itself.
  void store(const Tensor& values) const;
  void change(FunctionRef<void(const Tensor& values)> in_place) const;

 private:
  int64_t elements_ = 0;
  Tensor fp32_;
  kernels::LeanArray lean_;
};

// `values`, with zeros wherever the `masters` are zero. It keeps a pruned model's mask.
Tensor masked_like(const Tensor& masters, const Tensor& values);

// One of the arrays that are kept beside a parameter's master weights, for the elements that this rank holds.
struct StateArray {
  std::string name;  // checkpoints store it
  FlatArray array;
};

}  // namespace mantissa
