#pragma once

#include <vector>

#include "core/communicator.h"
#include "core/philox.h"
#include "optim/flat_array.h"
#include "optim/part.h"

namespace mantissa {

// The ranks that hold some parameters.
struct Holders {
  const Communicator* shards;    // each has a slice of the masters
  const Communicator* replicas;  // each has a copy of the same slice
  const Communicator* tensor;    // each has a part of a split parameter, and a copy of any other
  const Communicator* all;       // along those three axes
  // Whether the tensor-parallel ranks each see only a part of an unsplit parameter's gradient.
  bool has_partial_gradients = false;
  // The pipeline ranks with a copy of their own, as the first and the last have of a tied embedding. Empty
  // unless there are several.
  std::vector<int> twins{};
  bool is_later_twin = false;
};

// A group of parameters stored back to back in flat buffers, so that one call all-gathers, reduces or updates
// them all. The buffers divide into equal slices, and each rank of the shard group owns one. The padding
// between parameters is always zero.
struct FlatUnit {
  // One parameter's place in the unit.
  struct Segment {
    Parameter* parameter;
    Shape shape;  // the shape of this rank's tensor-parallel part
    Part part;
    int64_t spare_rows;
    int64_t first, length;  // the range of elements in the unit, including padding
  };

  // The elements of a segment that fall in this rank's slice: their offset in each, and their count.
  struct Overlap {
    int64_t in_segment, in_slice, count;
  };

  Overlap overlap(const Segment& segment) const;
  // That overlap of `slice`, which is laid out like `masters`.
  Tensor part_of(const Tensor& slice, const Segment& segment) const;
  FlatArray masters_of(const Segment& segment) const;
  // All-gathers a matrix's tensor-parallel part from each rank's overlap, `own`. All its shards' ranks must
  // call it.
  Tensor gather(const Tensor& own, const Segment& segment) const;
  // The overlap's elements of such a part.
  Tensor overlap_of(const Tensor& part, const Segment& segment) const;
  // Writes the overlap's part of `values` to `target`, which has the overlap's length.
  void fill(const Tensor& target, const Segment& segment, const Initializer& values,
            const RandomStream& stream) const;
  // This rank's slice of the weights, in the dtype that ops read.
  Tensor working() const { return rounded.defined() ? rounded : masters.values(); }
  // The working weights that whoever writes the masters must write too. Undefined if the masters include
  // them.
  Tensor separate_rounded() const { return masters.is_lean() ? Tensor() : rounded; }
  // How many ranks of this stage hold the same slice, and this rank's number among them.
  int copies() const { return holders.replicas->size() * (is_split ? 1 : holders.tensor->size()); }
  int copy() const {
    return holders.replicas->rank() + (is_split ? 0 : holders.tensor->rank() * holders.replicas->size());
  }
  // Whether this rank adds its slice to a sum over the world, so that each value is counted once.
  bool counts() const { return copy() == 0 && !holders.is_later_twin; }

  std::vector<Segment> segments;
  Holders holders{};
  int64_t length = 0;
  int64_t slice_first = 0;
  bool is_split = false;  // each tensor-parallel rank holds different values
  bool is_small = false;  // holds biases and gains, too small for a collective each
  // This rank's slices. `rounded` is undefined if ops read FP32.
  FlatArray masters;
  Tensor rounded, gradients;
  Tensor kept;  // all slices of `working`; undefined if gathered for each use
};

struct UnitOptions {
  DType compute = DType::fp32;
  Device device = Device::cpu;
  Holders holders{};
  bool splits_vocabulary = false;
  bool keeps_weights = true;
  const Parameter* always_kept = nullptr;
  bool lean = false;  // whether masters are their 16-bit working weights and one more byte
};

// Groups trainable parameters with the same holders into units, in model order except that `is_small` units
// come first. The master weights start at zero, and the gradients are not allocated.
std::vector<FlatUnit> cut_into_units(const std::vector<Parameter*>& parameters, const UnitOptions& options);

}  // namespace mantissa
